"""Gaps cut from the toys' right answers, as an editor would ask to have them filled."""

import random
from typing import NamedTuple

from vllm_dllm.checkpoints.tasks import draw_problems


class Gap(NamedTuple):
    prompt: list[int]
    text: str
    suffix: str


def random_gaps(tokenizer, count):
    """Of 1 to 16 tokens, anywhere before the last. A shuffle has no one right filling."""
    rng, gaps = random.Random(0), []
    problems = [problem for problem in draw_problems(2 * count) if problem.task != "shuffle"]
    for problem in problems[:count]:
        answer, length = tokenizer.encode(problem.answer), rng.randint(1, 16)
        start = rng.randrange(len(answer) - length)
        text, suffix = answer[start : start + length], answer[start + length :]
        prompt = tokenizer.encode(problem.prompt) + answer[:start]
        gaps.append(Gap(prompt, tokenizer.decode(text), tokenizer.decode(suffix)))
    return gaps
