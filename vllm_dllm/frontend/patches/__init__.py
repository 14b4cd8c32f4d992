"""Every place where we reach into vLLM because it has no extension point.

Each patch leaves other models alone. docs/porting.md lists them, with their tests.
"""

import logging
from importlib import import_module

from vllm_dllm.config.moved_hooks import moved_patches
from vllm_dllm.config.vllm_hooks import PATCHES

# With these, a diffusion model's start gets as far as the refusal that names what has moved.
_NEEDED_TO_REFUSE = "registry", "arguments"


def apply() -> None:
    """A patch that no longer fits could break any model, so then we apply as few as we can."""
    moved = {module: list(moved_patches(patches)) for module, patches in PATCHES.items()}
    modules = list(PATCHES)
    if faults := [fault for each in moved.values() for fault in each]:
        logging.getLogger("vllm.dllm").warning(
            "Diffusion models will not start: %s. Other models are not affected.", "; ".join(faults)
        )
        modules = [module for module in _NEEDED_TO_REFUSE if not moved[module]]
    for module in modules:
        import_module(f"{__name__}.{module}").apply()
