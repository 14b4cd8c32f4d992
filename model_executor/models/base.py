"""What turns one of vLLM's causal backbones into a diffusion model."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig

Weights = Iterable[tuple[str, Tensor]]
_EXPERT_PARTS = {"w13": ("gate_proj", "up_proj"), "w2_": ("down_proj",)}


class DiffusionModel(nn.Module):
    # LoRA on these assumes one lookup a row and one row of logits a request.
    embedding_modules: dict[str, str] = {}
    packed_modules_mapping: dict[str, list[str]]

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        backbone: Any = super()
        backbone.__init__(vllm_config=vllm_config, prefix=prefix)
        self._quantised = vllm_config.quant_config is not None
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

    def rename(self, weights: Weights) -> Weights:
        return weights

    def load_weights(self, weights: Weights) -> set[str]:
        if self._expects_whole_checkpoint:  # later calls update a few weights at a time
            weights, self._expects_whole_checkpoint = self._audit(weights), False
        backbone: Any = super()
        return backbone.load_weights(self.rename(weights))

    def _audit(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """vLLM's own check lets a missing linear layer and a stray bias pass."""

        def key(name: str) -> str:  # each quantisation names a layer's tensors in its own way
            return name.rpartition(".")[0] if self._quantised else name

        expected = {key(self.published_name(name)) for name in self._checkpoint_names()}
        missing, tied_head = set(expected), self.published_name("lm_head.weight")
        for name, tensor in weights:
            known = name in expected or name == tied_head or "rotary_emb" in name
            if not (known or self._quantised):
                raise ValueError(f"The checkpoint has an unexpected weight: {name}.")
            missing.discard(key(name))
            yield name, tensor
        if missing:
            more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
            raise ValueError(f"The checkpoint lacks {', '.join(sorted(missing)[:5])}{more}.")

    def _checkpoint_names(self) -> Iterator[str]:
        """Undo vLLM's fusing of projections and of experts."""
        for name, _ in self.named_parameters():
            path, _, kind = name.rpartition(".")
            parent, _, module = path.rpartition(".")
            if module == "routed_experts":
                config: Any = self.config
                for part in _EXPERT_PARTS.get(kind[:3], ()):
                    yield from (f"{parent}.{e}.{part}.weight" for e in range(config.num_experts))
            elif parts := self.packed_modules_mapping.get(module):
                yield from (f"{parent}.{part}.{kind}" for part in parts)
            elif module != "attn":  # whose scales are optional
                yield name
