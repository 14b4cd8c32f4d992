"""One mixed batch of requests, and whether two engines answered it alike."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_dllm.tools.checks.verdicts import LOGPROB_TOLERANCE, Verdict

LOGPROBS = 5
# A sampled token is then always among those whose logprobs are returned.
SAMPLED = {"temperature": 0.7, "top_k": 3, "top_p": 0.9}


class Answer(NamedTuple):
    policy: str
    tokens: list[int]
    logprobs: list[dict[int, float]]
    text: str
    finish_reason: str
    forward_passes: int


def answer_all(
    llm: Any, prompts: Sequence[Any], policies: Sequence[str], lookahead: int
) -> list[Answer]:
    """Every policy answers every prompt, and samples for the last. The lengths differ."""
    from vllm import SamplingParams

    cases = [(policy, index) for policy in policies for index in range(len(prompts))]
    params = [
        SamplingParams(
            max_tokens=48 - 7 * index,
            seed=0,
            logprobs=LOGPROBS,
            extra_args={"decoding": policy, "report": True, "lookahead": lookahead},
            **(SAMPLED if index == len(prompts) - 1 else {"temperature": 0}),
        )
        for policy, index in cases
    ]
    requests = llm.generate([prompts[index] for _, index in cases], params, use_tqdm=False)
    answers = []
    for (policy, _), request in zip(cases, requests, strict=True):
        (output,) = request.outputs
        rows = [{token: entry.logprob for token, entry in row.items()} for row in output.logprobs]
        ending = output.finish_reason, output.spec_decode_metrics.forward_passes
        answers.append(Answer(policy, list(output.token_ids), rows, output.text, *ending))
    return answers


def compare_answers(fast: Sequence[Answer], plain: Sequence[Answer], dtype: torch.dtype) -> Verdict:
    """In float32 the tokens must be equal. In 16 bits, padding alone changes how sums round.

    There two answers may part where each one's token was among the other's likeliest. A few may
    part anywhere, since a near tie at a later position can be committed first.
    """
    equal = unexplained = 0
    gaps = []
    for ours, theirs in zip(fast, plain, strict=True):
        equal += ours.tokens == theirs.tokens
        rows = zip(ours.tokens, theirs.tokens, ours.logprobs, theirs.logprobs, strict=False)
        for token, other, row, other_row in rows:
            if token != other:
                unexplained += token not in other_row or other not in row
                break
            gaps.append(abs(row[token] - other_row[token]))
        else:
            unexplained += ours.tokens != theirs.tokens
    passed = equal == len(fast) if dtype == torch.float32 else 4 * unexplained <= len(fast)
    usual_gap = float(np.median(gaps)) if gaps else math.inf  # NumPy's is NaN if any gap is
    passed &= usual_gap <= LOGPROB_TOLERANCE[dtype]
    detail = f"{equal} of {len(fast)} answers are equal"
    if equal < len(fast):
        detail += f", and {len(fast) - equal - unexplained} part at a near tie"
    if gaps:
        detail += f"; logprobs usually differ by {usual_gap:.1e}"
    return Verdict.of(passed, detail)
