"""Find where an answer is repeating a text: the request's prediction, or its own prompt.

A match depends on the answer's last tokens alone. So it is found again after an insertion or a
deletion, and does not depend on how the answer was cut into passes.
"""

import numpy as np

from vllm_dllm.model_executor.compiled import compiled
from vllm_dllm.model_executor.step.windows import Cursors
from vllm_dllm.scheduler.limits import AHEAD, PREDICTION_MATCH, PROMPT_MATCH

_LONGEST_MATCH = 32


@compiled
def continuation(cursors: Cursors, slot: int, known: int) -> np.ndarray:
    """The tokens that a matching text has after `known` tokens. A longer match gives more."""
    request = cursors.requests[slot]
    prompt = cursors.history[slot, : request.prompt_length]
    answer = cursors.history[slot, request.prompt_length : known]
    prediction = cursors.predictions[slot, : request.predicted]
    place, matched = _best_match(prediction, answer, True)
    if matched >= PREDICTION_MATCH:
        return prediction[place : place + min(4 * matched, AHEAD) + 1]
    if request.repeats_prompt:
        place, matched = _best_match(prompt, answer, False)
        if matched >= PROMPT_MATCH:
            return prompt[place : place + 2 * matched + 1]
    return prediction[:0]


@compiled
def _best_match(text: np.ndarray, answer: np.ndarray, begins_answer: bool) -> tuple[int, int]:
    """The index in `text` that follows the longest run of the answer's last tokens, and that run's
    length. Ties go to the index nearest the answer's own length. With `begins_answer`, a text that
    has matched from its start counts as the longest match."""
    best = longest = 0
    for place in range(len(text)):
        matched, most = 0, min(place, len(answer), _LONGEST_MATCH)
        while matched < most and text[place - 1 - matched] == answer[len(answer) - 1 - matched]:
            matched += 1
        if begins_answer and matched == place == len(answer):
            matched = _LONGEST_MATCH
        nearer = abs(place - len(answer)) < abs(best - len(answer))
        if matched > longest or (matched == longest and nearer):
            best, longest = place, matched
    return best, longest
