"""The package of outside policies in examples/baselines."""

import tomllib
from contextlib import contextmanager
from importlib import import_module

import pytest

from tests.support import ROOT
from vllm_dllm.policies.registry import BUILT_IN, _installed

PACKAGE = ROOT / "examples/baselines"
_PROJECT = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]
BASELINES = _PROJECT["entry-points"]["vllm_dllm.policies"]


@contextmanager
def baselines_on_offer():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(PACKAGE)
        for name, entry in BASELINES.items():
            module, policy = entry.split(":")
            patch.setitem(BUILT_IN, name, getattr(import_module(module), policy))
        yield
    _installed.cache_clear()  # an install leaves entry points in the package's folder
