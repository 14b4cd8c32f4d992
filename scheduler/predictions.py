"""Count how much of a request's prediction appears in its answer, under any policy."""

from collections import Counter
from collections.abc import Sequence

from vllm_dllm.scheduler.limits import EXPECTED_MATCH

_START = (-1,) * EXPECTED_MATCH


class PredictionTally:
    """A token of the prediction counts as accepted if the answer has it after the same two tokens,
    since that is where it can serve as a draft. Each counts once."""

    def __init__(self, prediction: Sequence[int]) -> None:
        self.length, padded = len(prediction), (*_START, *prediction)
        self._unused = Counter(zip(*(padded[i:] for i in range(len(_START) + 1)), strict=False))
        self._last: tuple[int, ...] = _START

    def accepts(self, token: int) -> bool:
        """Call it for each token of the answer in turn."""
        run = (*self._last, token)
        self._last = run[1:]
        if not self._unused[run]:
            return False
        self._unused[run] -= 1
        return True
