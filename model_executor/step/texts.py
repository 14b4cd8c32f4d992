"""Find where an answer is repeating a text: the request's prediction, or its own prompt.

A match depends on the answer's last tokens alone. So it is found again after an insertion or a
deletion, and does not depend on how the answer was cut into passes.
"""

import numpy as np

from vllm_dllm.model_executor.compiled import compiled
from vllm_dllm.model_executor.step.text_index import LONGEST_MATCH, best_match
from vllm_dllm.model_executor.step.windows import OF_PREDICTION, OF_PROMPT, Cursors
from vllm_dllm.scheduler.limits import AHEAD, PREDICTION_MATCH, PROMPT_MATCH


@compiled
def continuation(cursors: Cursors, slot: int, known: int) -> np.ndarray:
    """The tokens that a matching text has after `known` tokens. A longer match gives more."""
    request, indexes = cursors.requests[slot], cursors.text_indexes[slot]
    prompt = cursors.history[slot, : request.prompt_length]
    answer = cursors.history[slot, request.prompt_length : known]
    prediction = cursors.predictions[slot, : request.predicted]
    if _begins_with(prediction, answer):
        place, matched = len(answer), LONGEST_MATCH
    else:
        place, matched = best_match(indexes[OF_PREDICTION], prediction, PREDICTION_MATCH, answer)
    if matched:
        return prediction[place : place + min(4 * matched, AHEAD) + 1]
    if request.repeats_prompt:
        place, matched = best_match(indexes[OF_PROMPT], prompt, PROMPT_MATCH, answer)
        if matched:
            return prompt[place : place + 2 * matched + 1]
    return prediction[:0]


@compiled
def _begins_with(prediction: np.ndarray, answer: np.ndarray) -> bool:
    """A short answer that has followed its prediction from the start has the longest match."""
    if len(answer) > LONGEST_MATCH or len(answer) >= len(prediction):
        return False
    matched = 0
    while matched < len(answer) and prediction[matched] == answer[matched]:
        matched += 1
    return matched == len(answer)
