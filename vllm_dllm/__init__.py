"""Diffusion language models and their decoders, inside vLLM."""

from importlib import import_module
from typing import Any

# Imported on first use, so that the commands start without torch and vLLM.
_EXPORTS = {
    "Report": "vllm_dllm.frontend.report",
    "report_of": "vllm_dllm.frontend.report",
    "score": "vllm_dllm.frontend.scoring.offline",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)
