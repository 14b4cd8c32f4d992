"""Find where an answer is repeating a text: the one that its client expects, or its own prompt.

A match depends on the answer's last tokens alone. So it is found again after an insertion or a
deletion, and does not depend on how the answer was cut into passes.
"""

import numpy as np

from vllm_dllm.model_executor.compiled import compiled
from vllm_dllm.model_executor.step.tables import (
    OF_EXPECTED,
    OF_PROMPT,
    RequestTables,
)
from vllm_dllm.model_executor.step.text_index import LONGEST_MATCH, best_match
from vllm_dllm.scheduler.limits import AHEAD, EXPECTED_MATCH, PROMPT_MATCH


@compiled
def continuation(tables: RequestTables, slot: int, known: np.ndarray) -> np.ndarray:
    """The tokens that a matching text has after the `known` ones. A longer match gives more."""
    request, indexes = tables.requests[slot], tables.text_indexes[slot]
    prompt = tables.history[slot, : request.prompt_length]
    answer = known[request.prompt_length :]
    expected = tables.expected[slot, : request.expected_length]
    if _begins_with(expected, answer):
        position, matched = len(answer), LONGEST_MATCH
    else:
        position, matched = best_match(indexes[OF_EXPECTED], expected, EXPECTED_MATCH, answer)
    if matched:
        return expected[position : position + min(4 * matched, AHEAD) + 1]
    if request.repeats_prompt:
        position, matched = best_match(indexes[OF_PROMPT], prompt, PROMPT_MATCH, answer)
        if matched:
            return prompt[position : position + 2 * matched + 1]
    return expected[:0]


@compiled
def _begins_with(expected: np.ndarray, answer: np.ndarray) -> bool:
    """A short answer that has followed its expected text from the start has the longest match."""
    if len(answer) > LONGEST_MATCH or len(answer) >= len(expected):
        return False
    matched = 0
    while matched < len(answer) and expected[matched] == answer[matched]:
        matched += 1
    return matched == len(answer)
