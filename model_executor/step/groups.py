"""Sort a pass's windows into groups, each of which one run of one policy can serve."""

from collections.abc import Sequence

import numpy as np

from vllm_dllm.model_executor.compiled import compiled
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.records import Records
from vllm_dllm.model_executor.step.step import Group
from vllm_dllm.model_executor.step.tables import Request
from vllm_dllm.model_executor.step.windows import Source, Windows, length
from vllm_dllm.scheduler.geometry import NONE, Kind

NEXT_TOKEN = 0  # the index of the policy that every left-to-right step runs
_NARROWNESS, _POLICY, _DEPTH = range(3)  # the keys to sort by, of which the last counts most


def group(windows: Windows, requests: Records[Request], buckets: Sequence[Buckets]) -> list[Group]:
    """`buckets` is by policy. The windows of chains are grouped by depth too, and those groups come
    in the order of their depth."""
    keys = _keys(windows, requests)
    order, groups = np.lexsort(keys), []
    for first, end, policy, depth in _runs(keys, order).tolist():
        chained = depth != NONE
        while first < end:
            width = buckets[policy].width(-int(keys[_NARROWNESS, order[first]]))
            stop = min(end, first + buckets[policy].most_members(width, chained))
            groups.append(Group(policy, order[first:stop], width, chained))
            first = stop
    return groups


@compiled
def _keys(windows: Windows, requests: Records[Request]) -> np.ndarray:
    """[keys, windows]. The depth is NONE outside a chain, and the policy is NONE for a WRITE."""
    keys = np.empty((3, len(windows)), np.int64)
    for index, window in enumerate(windows):
        width, policy, depth = length(window), window.policy, NONE
        if window.source == Source.GUESSES:  # one may be of a later sub-block, which can be wider
            width, depth = requests[window.slot].sub_block, window.depth
        elif window.kind in (Kind.NEXT_TOKEN, Kind.DRAFTING):
            policy = NEXT_TOKEN
        elif window.kind == Kind.WRITE:
            policy = NONE
        keys[_NARROWNESS, index], keys[_POLICY, index], keys[_DEPTH, index] = -width, policy, depth
    return keys


@compiled
def _runs(keys: np.ndarray, order: np.ndarray) -> np.ndarray:
    """For each run of one policy and depth: its bounds in `order`, and those two."""
    runs, count, last = np.empty((len(order), 4), np.int64), 0, (NONE, NONE)
    for rank, index in enumerate(order):
        policy, depth = keys[_POLICY, index], keys[_DEPTH, index]
        if (policy, depth) != last:
            runs[count, 0], runs[count, 2], runs[count, 3] = rank, policy, depth
            count, last = count + 1, (policy, depth)
        if count:
            runs[count - 1, 1] = rank + 1
    return runs[:count]
