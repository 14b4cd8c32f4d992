"""What turns one of vLLM's causal backbones into a diffusion model."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig

from vllm_dllm.kernels.attention import Radius

Weights = Iterable[tuple[str, Tensor]]
_EXPERT_PARTS = {"w13": ("gate_proj", "up_proj"), "w2_": ("down_proj",)}
_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|gate_proj|up_proj|down_proj)")


class DiffusionModel(nn.Module):
    # No LoRA on the embedding or the head: vLLM's assumes one lookup for each row, and one row of
    # logits for each request.
    embedding_modules: dict[str, str] = {}
    packed_modules_mapping: dict[str, list[str]]
    radius: Radius | None = None  # of its sliding layers

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        backbone: Any = super()
        backbone.__init__(vllm_config=vllm_config, prefix=prefix)
        self._quantised = vllm_config.quant_config is not None
        self.checkpoint_shapes: dict[str, tuple[int, ...]] = {}
        """By published name. Empty unless a whole, unquantised checkpoint was loaded."""
        self._expects_whole_checkpoint = not (
            vllm_config.load_config.load_format == "dummy"
            or vllm_config.parallel_config.enable_ep_weight_filter
        )

    @staticmethod
    def get_model_state_cls() -> type:
        # Imported late: the front end inspects model classes, and needs no worker code.
        from vllm_dllm.model_executor.state import DiffusionModelState

        return DiffusionModelState

    def published_name(self, name: str) -> str:
        """The family's name for what the backbone's own checkpoints call `name`."""
        return name

    def backbone_name(self, published_name: str) -> str:
        return published_name

    def load_weights(self, weights: Weights) -> set[str]:
        weights = self._served_weights(weights)
        if self._expects_whole_checkpoint:  # later calls update a few weights at a time
            weights, self._expects_whole_checkpoint = self._audit(weights), False
        backbone: Any = super()
        return backbone.load_weights((self.backbone_name(name), w) for name, w in weights)

    def check_replacement(self, weights: Weights) -> None:
        """Raise unless these have the names and shapes that the model started from."""
        missing = set(self.checkpoint_shapes)
        for name, tensor in self._served_weights(weights):
            shape = self.checkpoint_shapes.get(name)
            if shape is None and self.checkpoint_shapes and not self._is_optional(name):
                raise ValueError(f"The checkpoint has an unexpected weight: {name}.")
            if shape not in (None, tensor.shape):
                raise ValueError(f"{name} has the shape {tuple(tensor.shape)}, not {shape}.")
            missing.discard(name)
        _refuse_missing(missing)

    def _served_weights(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        return _with_experts_apart(weights)

    def _is_optional(self, name: str) -> bool:
        """A checkpoint may repeat a tied head, and may hold the rotary tables."""
        return name == self.published_name("lm_head.weight") or "rotary_emb" in name

    def _audit(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """Pass `weights` on, and refuse a missing or unexpected one. vLLM's own check lets a
        missing linear layer and a stray bias through."""

        def key(name: str) -> str:  # each quantisation names a layer's tensors in its own way
            return name.rpartition(".")[0] if self._quantised else name

        expected = {key(self.published_name(name)) for name in self._checkpoint_names()}
        missing = set(expected)
        for name, tensor in weights:
            if name in expected and not self._quantised:
                self.checkpoint_shapes[name] = tuple(tensor.shape)
            elif not (self._quantised or self._is_optional(name)):
                raise ValueError(f"The checkpoint has an unexpected weight: {name}.")
            missing.discard(key(name))
            yield name, tensor
        _refuse_missing(missing)

    def _checkpoint_names(self) -> Iterator[str]:
        """The weights that a checkpoint must have, with vLLM's fused ones split up again."""
        for name, _ in self.named_parameters():
            path, _, kind = name.rpartition(".")
            parent, _, module = path.rpartition(".")
            if module == "routed_experts":
                config: Any = self.config
                for part in _EXPERT_PARTS.get(kind[:3], ()):
                    yield from (f"{parent}.{e}.{part}.weight" for e in range(config.num_experts))
            elif parts := self.packed_modules_mapping.get(module):
                yield from (f"{parent}.{part}.{kind}" for part in parts)
            elif module != "attn":  # attention's only parameters are optional scales
                yield name


def _with_experts_apart(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """A trainer may stack each projection of a layer's experts into one tensor."""
    for name, tensor in weights:
        if stacked := _STACKED_EXPERTS.fullmatch(name):
            experts, name = stacked.groups()
            parts = _EXPERT_PARTS["w13"] if name == "gate_up_proj" else (name,)
            for part, stack in zip(parts, tensor.chunk(len(parts), dim=1), strict=True):
                yield from ((f"{experts}.{n}.{part}.weight", own) for n, own in enumerate(stack))
        else:
            yield name, tensor


def _refuse_missing(names: set[str]) -> None:
    if names:
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise ValueError(f"The checkpoint lacks {', '.join(sorted(names)[:5])}{more}.")
