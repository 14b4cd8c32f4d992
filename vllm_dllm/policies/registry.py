"""Policies by name: ours, and those that other packages declare as entry points."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from vllm_dllm.policies.asrd import ASRD
from vllm_dllm.policies.base import Policy
from vllm_dllm.policies.dico import DiCo
from vllm_dllm.policies.fixed import Fixed
from vllm_dllm.policies.s2d2 import S2D2
from vllm_dllm.policies.threshold import Threshold

BUILT_IN: dict[str, type[Policy]] = {
    "fixed": Fixed,
    "threshold": Threshold,
    "asrd": ASRD,
    "dico": DiCo,
    "s2d2": S2D2,
}


@cache
def _installed() -> dict[str, EntryPoint]:
    return {entry.name.lower(): entry for entry in entry_points(group="vllm_dllm.policies")}


def policy_names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *_installed()]))


def policy_class(name: str) -> type[Policy]:
    """An outside policy is imported on first use, so a broken one harms only its users."""
    return BUILT_IN[name] if name in BUILT_IN else _installed()[name].load()
