"""Policies by name: ours, other packages' entry points, and files that a command names."""

import json
import os
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from vllm_dllm.policies.asrd import ASRD
from vllm_dllm.policies.base import Policy
from vllm_dllm.policies.dico import DiCo
from vllm_dllm.policies.fixed import Fixed
from vllm_dllm.policies.renoise import Renoise
from vllm_dllm.policies.s2d2 import S2D2
from vllm_dllm.policies.threshold import Threshold

BUILT_IN: dict[str, type[Policy]] = {
    "fixed": Fixed,
    "threshold": Threshold,
    "asrd": ASRD,
    "dico": DiCo,
    "s2d2": S2D2,
    "renoise": Renoise,
}
# In the environment, so that the workers that a command starts inherit them.
FILES_VARIABLE = "DLLM_POLICY_FILES"


class UnloadablePolicy(ValueError):
    """An outside policy's module cannot be imported, or lacks its class."""


@cache
def _installed() -> dict[str, EntryPoint]:
    return {entry.name.lower(): entry for entry in entry_points(group="vllm_dllm.policies")}


def policy_files() -> dict[str, tuple[str, str]]:
    """By the policy's name, its file and its class."""
    return json.loads(os.environ.get(FILES_VARIABLE, "{}"))


def add_policy_file(path: Path, class_name: str) -> str:
    """Returns the policy's name. This runs the file, so no text of a request may reach it."""
    if not (path := path.expanduser()).is_file():
        raise ValueError(f"There is no file {path} to take the policy {class_name} from.")
    name, file, files = f"{path.name}:{class_name}", str(path.resolve()), policy_files()
    if (other := files.setdefault(name.lower(), (file, class_name))[0]) != file:
        raise ValueError(f"{other} and {file} both give the policy {name}. Rename one file.")
    _from_file(file, class_name)
    os.environ[FILES_VARIABLE] = json.dumps(files)
    return name


@cache
def _module(file: str) -> ModuleType:
    sys.path.append(str(Path(file).parent))  # so that it can import its neighbours
    # Under its own name, it could hide a module that is already in use.
    spec = spec_from_file_location(f"policy_file_{len(sys.modules)}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _from_file(file: str, class_name: str) -> type[Policy]:
    try:
        found = getattr(_module(file), class_name, None)
    except Exception as error:  # someone else's code
        raise UnloadablePolicy(f"{file} cannot be loaded: {error!r}") from error
    if not (isinstance(found, type) and issubclass(found, Policy)):
        raise UnloadablePolicy(f"{file} has no subclass of Policy named {class_name}.")
    return found


def policy_names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *_installed(), *policy_files()]))


def policy_class(name: str) -> type[Policy]:
    """An outside policy is imported on first use, so a broken one harms only its users."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    if in_file := policy_files().get(name):
        return _from_file(*in_file)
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
