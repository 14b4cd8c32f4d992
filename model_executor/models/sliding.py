"""Give vLLM's backbones our attention where some of their layers slide.

Those layers build their attention themselves, with no hook. vLLM's sliding layer is centred on each
row and has pages of its own, and its encoder's has no cache. So while a backbone is built, the name
by which it builds them means `_attention`. Delete this when a backbone takes that class as an
argument.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from vllm.model_executor.layers.attention import Attention

from vllm_dllm.model_executor.attention.backend import (
    SlidingAttentionBackend,
    WindowAttentionBackend,
)


def _attention(*args: Any, per_layer_sliding_window: int | None, **kwargs: Any) -> Attention:
    kwargs.pop("cache_config", None)  # it may hold a window for every layer
    backend = SlidingAttentionBackend if per_layer_sliding_window else WindowAttentionBackend
    return Attention(*args, attn_backend=backend, **kwargs)


@contextmanager
def our_attention(module: ModuleType, name: str) -> Iterator[None]:
    theirs = getattr(module, name)
    setattr(module, name, _attention)
    try:
        yield
    finally:
        setattr(module, name, theirs)
