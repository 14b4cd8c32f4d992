"""Find the hooks that the installed vLLM no longer has as we expect them.

Nothing else would notice. An override under a name that vLLM has dropped is never called, and a
request then hangs.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from inspect import Parameter
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from vllm_dllm.config.vllm_hooks import Overrides, Patches
from vllm_dllm.config.vllm_version import SUPPORTED_VLLM

_STARS = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def refuse_moved(faults: Iterable[str]) -> None:
    if named := "; ".join(faults):
        raise ValueError(
            f"Diffusion models cannot start, because this vLLM differs from the {SUPPORTED_VLLM} "
            f"that vllm-dllm builds on: {named}. Install vllm=={SUPPORTED_VLLM}."
        )


def moved_overrides(overrides: Overrides) -> Iterator[str]:
    for path, names in overrides.items():
        ours, bases = ours_and_vllms(path)
        for name in names.split():
            hook, method = f"{bases[0].__name__}.{name}", getattr(ours, name, None)
            if not hasattr(bases[0], name):
                yield f"{hook} is gone"
            elif inspect.isroutine(method):
                if not takes_the_same(method, getattr(bases[0], name)):
                    yield f"{hook} takes other parameters"
                if name.startswith("_") and not any(_calls(base, name) for base in bases):
                    yield f"{hook} is no longer called"


def moved_patches(patches: Patches) -> Iterator[str]:
    for path, read in patches.items():
        hook = path.replace(":", ".")
        try:
            theirs = resolve_name(path)
        except (ImportError, AttributeError):
            yield f"{hook} is gone"
            continue
        leading, _, by_name = (part.split() for part in read.partition("*"))
        taken = list(inspect.signature(theirs).parameters) if read else []
        if taken[: len(leading)] != leading or not set(by_name) <= set(taken):
            yield f"{hook} takes other parameters"


def ours_and_vllms(path: str) -> tuple[type, list[type]]:
    """Our class, and those of its ancestors that are vLLM's."""
    module, _, name = path.rpartition(".")
    ours = resolve_name(f"vllm_dllm.{module}:{name}")
    return ours, [base for base in ours.__mro__ if base.__module__.startswith("vllm.")]


def takes_the_same(ours: Callable[..., Any], theirs: Callable[..., Any]) -> bool:
    """Ours may shorten a name, as `scheduler_output` to `output`, or leave the rest to stars."""
    taken, passed = inspect.signature(ours).parameters, inspect.signature(theirs).parameters
    named = [name for name, parameter in taken.items() if parameter.kind not in _STARS]
    has_stars = len(named) < len(taken)
    if len(named) > len(passed) or (len(named) < len(passed) and not has_stars):
        return False
    return all(f"_{full}".endswith(f"_{name}") for name, full in zip(named, passed, strict=False))


def _calls(owner: type, method: str) -> bool:
    return f"self.{method}(" in Path(inspect.getfile(owner)).read_text(encoding="utf-8")
