"""Sort a pass's windows into groups, each of which one run of one policy can serve."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from vllm_dllm.model_executor.compiled import compiled
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.step import Group
from vllm_dllm.model_executor.step.windows import length
from vllm_dllm.scheduler.geometry import Kind

NEXT_TOKEN = 0  # the index of the policy that every left-to-right step runs
_FIELD_BITS = 16


def group(windows: np.ndarray, requests: np.ndarray, buckets: Sequence[Buckets]) -> list[Group]:
    """`buckets` is by policy. Windows that look ahead are grouped by depth too, and those groups
    come in the order of their depth."""
    keys = _keys(windows, requests)
    order = keys.argsort(kind="stable")
    bounds, policies, widths = _kinds(keys, order)
    groups = []
    for (first, end), policy in zip(pairwise(bounds.tolist()), policies.tolist(), strict=True):
        chained = bool(windows[order[first]]["quota"])
        while first < end:
            width = buckets[policy].width(int(widths[first]))
            stop = min(end, first + buckets[policy].most_members(width, chained))
            groups.append(Group(policy, order[first:stop], width, chained))
            first = stop
    return groups


@compiled
def _keys(windows: np.ndarray, requests: np.ndarray) -> np.ndarray:
    """[windows]: a sort key that packs the link of the chain, the policy, and the width, with the
    widest first. Link 0 is for windows with no guesses. A key of -1 runs no policy."""
    keys = np.full(len(windows), -1)
    for index, window in enumerate(windows):
        link, policy, width = 0, requests[window.slot].policy, length(window)
        if window.quota:  # a guess may be of a later sub-block, which can be wider
            link, width = 1 + window.depth, requests[window.slot].sub_block
        elif window.kind in (Kind.NEXT_TOKEN, Kind.DRAFT):
            policy = NEXT_TOKEN
        if window.kind != Kind.WRITE:
            keys[index] = (((link << _FIELD_BITS) + policy + 1) << _FIELD_BITS) - width
    return keys


@compiled
def _kinds(keys: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, ...]:
    """Unpack the sorted keys. Returns the bounds in `order` of each run of one link and policy,
    each run's policy, and each window's width."""
    bounds, policies, widths = np.empty((3, len(order) + 1), np.int64)
    count, last = 0, -1
    for place, index in enumerate(order):
        kind = keys[index] >> _FIELD_BITS
        widths[place] = -keys[index] % (1 << _FIELD_BITS)
        if kind != last:
            bounds[count] = place
            policies[count] = kind % (1 << _FIELD_BITS)
            count, last = count + 1, kind
    bounds[count] = len(order)
    return bounds[: count + 1], policies[:count], widths
