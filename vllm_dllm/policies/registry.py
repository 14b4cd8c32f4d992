"""Policies by name: ours, and those that other packages declare as entry points."""

from contextlib import suppress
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


class UnloadablePolicy(ValueError):
    """An outside policy's module cannot be imported, or lacks its class."""


@cache
def _installed() -> dict[str, EntryPoint]:
    return {entry.name.lower(): entry for entry in entry_points(group="vllm_dllm.policies")}


def policy_names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *_installed()]))


def policy_class(name: str) -> type[Policy]:
    """An outside policy is imported on first use, so a broken one harms only its users."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    entry = _installed()[name]
    try:
        return entry.load()
    except Exception as error:  # someone else's code
        raise UnloadablePolicy(f"The policy {name} cannot be loaded: {error!r}") from error


def loadable_policies() -> dict[str, type[Policy]]:
    classes = {}
    for name in policy_names():
        with suppress(UnloadablePolicy):
            classes[name] = policy_class(name)
    return classes
