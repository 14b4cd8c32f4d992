"""Score settings against the baseline, one token a step."""

from functools import partial
from typing import Any

from vllm_dllm.frontend.settings import BASELINE, Setting
from vllm_dllm.tools.cli.answers import Answer, Generation, Score
from vllm_dllm.tools.cli.tasks.matching import Verdict
from vllm_dllm.tools.cli.tasks.questions import Question, check_lengths
from vllm_dllm.tools.cli.tasks.review import judge_all


class Judge:
    """Scores settings on a set of questions: by their answers, or else by the baseline's."""

    def __init__(self, llm: Any, questions: list[Question], generation: Generation) -> None:
        check_lengths(llm, questions, generation)
        self._llm, self._generation = llm, generation
        self._prompts = [question.prompt for question in questions]
        answers, seconds = generation.answer(llm, self._prompts, BASELINE)
        self._questions = [
            question._replace(judge=question.judge or partial(_agrees, answer.text))
            for question, answer in zip(questions, answers, strict=True)
        ]
        self.baseline_answers = judge_all(self._questions, answers)
        self.baseline = self._score(answers, seconds)

    def score(self, setting: Setting) -> Score:
        return self._score(*self._generation.answer(self._llm, self._prompts, setting))

    def _score(self, answers: list[Answer], seconds: float) -> Score:
        right = sum(each.verdict.right for each in judge_all(self._questions, answers))
        return Score.of(answers, right, seconds)

    def loss(self, score: Score) -> float:
        """In points."""
        return 100 * (self.baseline.right - score.right) / score.prompts


def _agrees(baseline_text: str, text: str) -> Verdict:
    return Verdict(text == baseline_text, text, baseline_text)
