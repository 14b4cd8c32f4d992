"""The CPU platform: vLLM's standard wheel, with its usual model runner, on a CPU."""

import os
from contextlib import suppress
from importlib.metadata import entry_points

from vllm_dllm.config.vllm_version import is_supported_vllm


def detect() -> str | None:
    """The entry point. It claims a machine only if no other platform does."""
    if not is_supported_vllm():
        return None
    from vllm.platforms import builtin_platform_plugins
    from vllm.plugins import PLATFORM_PLUGINS_GROUP

    others = [e for e in entry_points(group=PLATFORM_PLUGINS_GROUP) if e.name != "vllm_dllm"]
    for probe in builtin_platform_plugins.values():
        with suppress(Exception):  # vLLM too reads a failed probe as "not here"
            if probe():
                return None
    for other in others:
        with suppress(Exception):
            if other.load()():
                return None
    # When vLLM finds no GPU driver it disables Triton, unless this variable is empty. Its model
    # runner cannot be imported without Triton's decorators, though we replace those kernels.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return "vllm_dllm.cpu.platform.StandardWheelCpuPlatform"
