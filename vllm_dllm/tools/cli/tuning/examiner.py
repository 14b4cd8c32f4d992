"""Score settings against the baseline, one token a step."""

from functools import partial
from typing import Any

from vllm.exceptions import VLLMValidationError

from vllm_dllm.frontend.settings import BASELINE, Setting
from vllm_dllm.tools.cli.answers import Generation, Score
from vllm_dllm.tools.cli.tasks.matching import same_text
from vllm_dllm.tools.cli.tasks.questions import Question, check_lengths
from vllm_dllm.tools.cli.tasks.review import Grader, score_of
from vllm_dllm.tools.cli.tuning.trials import Trial


class Examiner:
    """Has one set of questions. Where they have no answers, the baseline's stand in."""

    def __init__(
        self, llm: Any, questions: list[Question], generation: Generation, grader: Grader
    ) -> None:
        check_lengths(llm, questions, generation)
        self._llm, self._generation, self._grader = llm, generation, grader
        self._prompts = [question.prompt for question in questions]
        answers, seconds = generation.answer(llm, self._prompts, BASELINE)
        self._questions = [
            question._replace(judge=question.judge or partial(same_text, answer.text))
            for question, answer in zip(questions, answers, strict=True)
        ]
        self.baseline_answers = grader.grade(self._questions, answers)
        self.baseline = score_of(self.baseline_answers, seconds, len(questions), grader.measure)

    def trial(self, setting: Setting, max_loss: float) -> Trial:
        try:
            answers, seconds = self._generation.answer(self._llm, self._prompts, setting)
        except (ValueError, VLLMValidationError) as refusal:
            return Trial(setting, None, str(refusal))
        judged, measure = self._grader.grade(self._questions, answers), self._grader.measure
        loss = self.loss(score := score_of(judged, seconds, len(answers), measure))
        fault = f"loses {loss:.{measure.digits}f} {measure.unit}" if loss > max_loss else None
        return Trial(setting, score, fault)

    def loss(self, score: Score) -> float:
        """In the measure's unit."""
        return score.measure.scale * (self.baseline.total - score.total) / score.prompts
