"""An answer's number under `--judge`."""

import argparse
import math
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from tqdm import tqdm

from vllm_dllm.tools.cli.answers import Answer, Generation, Passage, prompt_tokens
from vllm_dllm.tools.cli.comparison.sources import checkpoint_digests
from vllm_dllm.tools.cli.judging.causal import CausalModel, Text
from vllm_dllm.tools.cli.judging.likelihood_log import LikelihoodLog
from vllm_dllm.tools.cli.measures import LIKELIHOOD, LIKELIHOOD_RATIO
from vllm_dllm.tools.cli.tasks.questions import Question
from vllm_dllm.tools.cli.tasks.review import Judged


class Judge:
    """It refuses what it can when it is made, which is before the engine's slow start."""

    def __init__(self, args: argparse.Namespace, questions: Sequence[Question], log: Path) -> None:
        generation = Generation.from_args(args)
        self.measure = LIKELIHOOD_RATIO if args.blanks else LIKELIHOOD
        self._model, self._chat = CausalModel(args.judge, args.judge_dtype), generation.chat
        identity = {"model": args.judge, "dtype": args.judge_dtype}
        self._log = LikelihoodLog(log, identity | {"sources": checkpoint_digests(args.judge)})
        for question in questions:
            if isinstance(question.prompt, Passage):
                self._text(question, Answer(question.prompt.text, 0, 0))
            else:
                length = len(self._given(question)) + generation.max_tokens
                self._check_length(question, "the prompt with --max-tokens", length)

    def grade(self, questions: Sequence[Question], answers: Sequence[Answer]) -> list[Judged]:
        pairs = list(zip(cycle(questions), answers))
        texts = [self._text(*pair) for pair in pairs]
        originals = {
            question.source: self._text(question, Answer(question.prompt.text, 0, 0))
            for question in questions
            if isinstance(question.prompt, Passage)
        }
        self._score([*originals.values(), *texts])
        judged = []
        for (question, answer), text in zip(pairs, texts, strict=True):
            if originals:
                value = self._log[text] - self._log[originals[question.source]]
            else:  # a sum would favour the shortest answer
                value = self._log[text] / len(text.scored)
            judged.append(Judged(question, answer, value))
        return judged

    def _given(self, question: Question) -> tuple[int, ...]:
        tokenizer = self._model.tokenizer
        if isinstance(question.prompt, Passage):
            start = tokenizer.bos_token_id
            return (tokenizer.eos_token_id if start is None else start,)
        try:
            return tuple(prompt_tokens(tokenizer, question.prompt, self._chat))
        except ValueError as error:
            raise ValueError(f"--judge {self._model.name}: {error}") from None

    def _text(self, question: Question, answer: Answer) -> Text:
        tokenizer = self._model.tokenizer
        scored = tokenizer.encode(answer.text, add_special_tokens=False, verbose=False)
        if not isinstance(question.prompt, Passage) and not (answer.cut_off and scored):
            scored.append(tokenizer.eos_token_id)  # so that ending too soon has its cost
        text = Text(self._given(question), tuple(scored))
        self._check_length(question, "the text", len(text.tokens))
        return text

    def _check_length(self, question: Question, what: str, length: int) -> None:
        if length > (self._model.context or length):
            raise ValueError(
                f"{question.source}: {what} has {length} tokens, and the context of the judge "
                f"{self._model.name} is {self._model.context}."
            )

    def _score(self, texts: list[Text]) -> None:
        new = [text for text in dict.fromkeys(texts) if text not in self._log]
        with tqdm(total=len(new), desc="Judging", unit="text", leave=False, delay=1) as progress:
            for batch in self._model.batches(new):
                likelihoods = self._model.log_likelihoods(batch)
                if not all(map(math.isfinite, likelihoods)):
                    raise ValueError(
                        f"The judge {self._model.name} gave a likelihood that is not finite. "
                        "Check its weights, or try a wider --judge-dtype."
                    )
                self._log.add(batch, likelihoods)
                progress.update(len(batch))
