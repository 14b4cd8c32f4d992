"""A dense transformer in plain torch: no pages, no batching of requests, no vLLM."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

KeysValues = tuple[Tensor, Tensor]  # each [batch, kv heads, keys, head size]

_LLADA_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm",
    "o_proj": "attn_out",
    "gate_proj": "ff_proj",
    "down_proj": "ff_out",
}
_LLADA_TOP_NAMES = {"embed_tokens": "wte", "norm": "ln_f", "lm_head": "ff_out"}


@dataclass(frozen=True)
class Shape:
    vocab: int
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    rope_theta: float
    eps: float
    qk_norm: bool

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Shape":
        if config["model_type"] == "llada":
            keys = "embedding_size d_model mlp_hidden_size n_layers n_heads n_kv_heads"
        else:
            keys = (
                "vocab_size hidden_size intermediate_size num_hidden_layers "
                "num_attention_heads num_key_value_heads"
            )
        vocab, hidden, mlp, layers, heads, kv_heads = (config[k] for k in keys.split())
        return cls(
            vocab,
            hidden,
            mlp,
            layers,
            heads,
            kv_heads,
            head_size=config.get("head_dim", hidden // heads),
            rope_theta=config["rope_theta"],
            eps=config["rms_norm_eps"],
            qk_norm=config["model_type"] == "sdar",
        )


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = size = shape.head_size
        self.input_layernorm = nn.RMSNorm(shape.hidden, shape.eps)
        self.q_proj = nn.Linear(shape.hidden, shape.heads * size, bias=False)
        self.k_proj = nn.Linear(shape.hidden, shape.kv_heads * size, bias=False)
        self.v_proj = nn.Linear(shape.hidden, shape.kv_heads * size, bias=False)
        self.o_proj = nn.Linear(shape.heads * size, shape.hidden, bias=False)
        self.q_norm = nn.RMSNorm(size, shape.eps) if shape.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(size, shape.eps) if shape.qk_norm else nn.Identity()
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden, shape.eps)
        self.gate_proj = nn.Linear(shape.hidden, shape.mlp, bias=False)
        self.up_proj = nn.Linear(shape.hidden, shape.mlp, bias=False)
        self.down_proj = nn.Linear(shape.mlp, shape.hidden, bias=False)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None, past: KeysValues | None
    ) -> tuple[Tensor, KeysValues]:
        normed = self.input_layernorm(x)
        q, k, v = (
            project(normed).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = _rotate(self.q_norm(q), cos, sin), _rotate(self.k_norm(k), cos, sin)
        own = k, v
        if past is not None:
            k, v = torch.cat([past[0], k], dim=2), torch.cat([past[1], v], dim=2)
        attended = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        x = x + self.o_proj(attended.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(x)
        return x + self.down_proj(F.silu(self.gate_proj(normed)) * self.up_proj(normed)), own


class DenseModel(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        self.shape = shape = Shape.from_config(config)
        self.embed_tokens = nn.Embedding(shape.vocab, shape.hidden)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.hidden, shape.eps)
        self.lm_head = nn.Linear(shape.hidden, shape.vocab, bias=False)

    def forward(
        self,
        embeds: Tensor,  # [batch, rows, hidden]
        positions: Tensor,  # [batch, rows]
        mask: Tensor | None = None,  # [batch, 1, rows, past keys + rows]
        past: list[KeysValues] | None = None,
    ) -> tuple[Tensor, list[KeysValues]]:
        """Return the rows' final hidden states, and their keys and values by layer."""
        size = self.shape.head_size
        frequencies = 1.0 / self.shape.rope_theta ** (torch.arange(0, size, 2) / size)
        angles = positions[:, None, :, None] * frequencies
        cos, sin = angles.cos().to(embeds.dtype), angles.sin().to(embeds.dtype)
        x, written = embeds, []
        for index, layer in enumerate(self.layers):
            x, own = layer(x, cos, sin, mask, past[index] if past else None)
            written.append(own)
        return self.norm(x), written

    def published_name(self, name: str) -> str:
        """The name that a parameter has in this family's checkpoint files."""
        *path, module, kind = name.split(".")
        if self.config["model_type"] == "llada":
            if path:
                module = f"blocks.{path[1]}.{_LLADA_LAYER_NAMES.get(module, module)}"
            return f"model.transformer.{_LLADA_TOP_NAMES.get(module, module)}.{kind}"
        if module in ("gate_proj", "up_proj", "down_proj"):
            path.append("mlp")
        elif path and "layernorm" not in module:
            path.append("self_attn")
        return name if module == "lm_head" else ".".join(["model", *path, module, kind])

    def published_weights(self) -> dict[str, Tensor]:
        return {self.published_name(name): w for name, w in self.state_dict().items()}

    @classmethod
    def load(cls, folder: Path) -> "DenseModel":
        model = cls(json.loads((folder / "config.json").read_bytes()))
        stored: dict[str, Tensor] = {}
        for shard in folder.glob("*.safetensors"):
            stored |= load_file(shard)
        model.load_state_dict({n: stored[model.published_name(n)] for n in model.state_dict()})
        return model.requires_grad_(False)
