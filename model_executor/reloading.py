"""Check a checkpoint before it replaces a running model's weights."""

import copy
import os
from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.model_loader import get_model_loader

# These map their files into memory, so reading names and shapes costs little.
_MAPPED_FORMATS = ("auto", "hf", "safetensors")


def check_checkpoint(model: Any, config: VllmConfig, path: str | None) -> None:
    """Refuse a checkpoint that does not fit. vLLM discards the old weights before it opens the new,
    so a failed reload would leave no model."""
    if path is not None and os.path.isabs(path) and not os.path.isdir(path):
        raise ValueError(f"weights_path is not a folder: {path}")
    if config.load_config.load_format not in _MAPPED_FORMATS:
        return
    source = copy.copy(config.model_config)
    if path is not None:
        source.model, source.revision = path, None
    model.check_replacement(get_model_loader(config.load_config).get_all_weights(source, model))
