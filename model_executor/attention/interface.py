"""What the step asks of attention: a plan on the CPU, and the loading of it on the device."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from vllm.v1.attention.backend import AttentionMetadataBuilder

from vllm_dllm.kernels.attention import Batch, write

# Takes the query, the key, the value, the cache, the scale and the output.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor, float, Tensor], None]
# Takes the key, the value, the cache as [cells, kv heads, 2 * head size], and the cells.
Write = Callable[[Tensor, Tensor, Tensor, Tensor], None]


@dataclass
class WindowAttentionMetadata:
    slot_mapping: Tensor  # [rows]: the cell of the cache that takes each row's key and value
    attend: Attend
    write: Write = write


class WindowAttentionBuilder(AttentionMetadataBuilder):
    """A step calls `plan`, `load` and `metadata`. vLLM's own dummy passes call `build`.

    Requests are known by their slots, from 0 to `max_num_seqs - 1`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.vllm_config
        heads = config.model_config.get_num_attention_heads(config.parallel_config)
        self.group = heads // self.kv_cache_spec.num_kv_heads  # query heads for each KV head

    def admit(self, slot: int, pages: np.ndarray) -> None:
        """Note the `pages` that a request got from the prefix cache. `plan` learns of its other
        pages from the rows that write them."""

    @abstractmethod
    def plan(self, batch: Batch, slots: np.ndarray, pages: np.ndarray, rows: int) -> np.ndarray:
        """What `load` needs, as flat int64 whose length depends on `rows` alone. No torch call.

        `slots` is [requests], `pages` is [slots, pages], and `rows` is the padded row count.
        A batch of no request gives a plan that touches only the null page.
        """

    def load(self, plan: Tensor, rows: int) -> None:
        """Move an uploaded plan to where the layers read it. A graph must be able to hold this."""

    @abstractmethod
    def metadata(self, rows: int) -> WindowAttentionMetadata:
        """For the forward context, when the backbone does not run from a full graph."""
