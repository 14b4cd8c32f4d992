"""The least time that a pass can take on this device, whatever runs it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from vllm_dllm.tools.bench.measure import PassSize, seconds_of


@dataclass(frozen=True)
class Rates:
    """Both count weights, in the model's precision."""

    read: float  # in a second
    multiplied: float  # by one row each, in a second


@torch.inference_mode()
def measure_rates(side: int, device: torch.device, dtype: torch.dtype) -> Rates:
    """`side` is that of a square matrix, which must be far larger than the device's cache."""
    weight = torch.randn(side, side, device=device, dtype=dtype)

    def best_rate(rows: int) -> float:
        product = partial(torch.nn.functional.linear, weight[:rows].clone(), weight)
        product()
        return weight.numel() / min(seconds_of(product, repeats=10) for _ in range(3))

    return Rates(read=best_rate(1), multiplied=side // 4 * best_rate(side // 4))


def weights_of_a_row(sizes: dict[str, Any]) -> tuple[int, int]:
    """In the backbone, and in the head. Of the experts, only those that one row chooses count."""
    hidden, layers = sizes["hidden_size"], sizes["num_hidden_layers"]
    heads = sizes["num_attention_heads"] + sizes["num_key_value_heads"]
    attention = 2 * hidden * heads * sizes["head_dim"]
    dense_layers = min(layers, sizes.get("first_k_dense_replace", layers))
    body = layers * attention + dense_layers * 3 * hidden * sizes["intermediate_size"]
    if "num_experts" in sizes:
        chosen = sizes["num_experts_per_tok"] + sizes["num_shared_experts"]
        experts = chosen * 3 * hidden * sizes["moe_intermediate_size"]
        body += (layers - dense_layers) * (experts + hidden * sizes["num_experts"])
    return body, hidden * sizes["vocab_size"]


def least_seconds(sizes: dict[str, Any], rates: Rates, size: PassSize) -> float:
    """The weights read once, or the products alone, whichever is slower."""
    body, head = weights_of_a_row(sizes)
    read = body + (head if size.head_rows else 0)
    multiplied = body * size.body_rows + head * size.head_rows
    return max(read / rates.read, multiplied / rates.multiplied)
