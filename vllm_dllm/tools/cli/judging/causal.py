"""A causal model in `transformers`. A process has room for only one vLLM engine."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from vllm_dllm.checkpoints import ALL_NAMES

_LOGITS_AT_ONCE = 2**26  # 256 MiB in float32


class Text(NamedTuple):
    given: tuple[int, ...]  # at least one token
    scored: tuple[int, ...]

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.given + self.scored


class CausalModel:
    """The weights load only when a text needs them."""

    def __init__(self, name: str, dtype: str) -> None:
        self.name, self._dtype = name, dtype
        if name in ALL_NAMES:
            raise self._not_causal("a diffusion model")
        if Path(name).exists() and not Path(name, "config.json").is_file():
            raise ValueError(f"--judge {name} is not a folder with a config.json.")
        try:
            kinds = PreTrainedConfig.get_config_dict(name)[0].get("architectures") or []
        except OSError as error:
            raise ValueError(f"--judge {name} cannot be read: {error}") from None
        if not set(kinds) & set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()):
            raise self._not_causal(" and ".join(kinds) or "of no named architecture")
        config = AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config()
        self.context: int | None = getattr(config, "max_position_embeddings", None)
        self._tokens_at_once = _LOGITS_AT_ONCE // max(config.vocab_size, 2**15)
        self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if self.tokenizer.eos_token_id is None:
            raise ValueError(f"--judge {name} has a tokenizer with no end token.")

    def _not_causal(self, what: str) -> ValueError:
        return ValueError(
            f"--judge must be a causal model that transformers knows, and {self.name} is {what}."
        )

    @cached_property
    def _network(self) -> Any:
        network = AutoModelForCausalLM.from_pretrained(
            self.name, dtype=self._dtype, trust_remote_code=False
        ).to("cuda" if torch.cuda.is_available() else "cpu")
        # Some classes, such as BERT's, are causal or not by their config.
        first, second = (
            network(torch.tensor([[1, last]], device=network.device)).logits[0, 0]
            for last in (2, 3)
        )
        if (first - second).abs().max() > 0.01 * first.std() + 1e-4:
            raise self._not_causal("one whose tokens see later ones")
        return network

    def batches(self, texts: Sequence[Text]) -> Iterator[list[Text]]:
        """Texts of like length go together. One that is longer than a batch goes alone."""
        left = sorted(texts, key=lambda text: -len(text.tokens))
        while left:
            count = max(1, self._tokens_at_once // len(left[0].tokens))
            yield left[:count]
            del left[:count]

    @torch.inference_mode()
    def log_likelihoods(self, batch: Sequence[Text]) -> list[float]:
        # No token sees the padding on its right, so the mask need not hide it.
        rows = [torch.tensor(text.tokens) for text in batch]
        try:
            tokens = torch.nn.utils.rnn.pad_sequence(rows, True).to(self._network.device)
            mask = torch.ones_like(tokens)
            logits = self._network(tokens, attention_mask=mask, use_cache=False).logits
        except torch.OutOfMemoryError:
            raise ValueError(
                f"The judge {self.name} does not fit on the GPU. Try --judge-dtype bfloat16, or "
                "leave it room beside the engine with --kv-cache-memory-bytes."
            ) from None
        sums = []
        for text, own, wanted in zip(batch, logits, tokens, strict=True):
            start, end = len(text.given), len(text.tokens)
            logprobs = own[start - 1 : end - 1].log_softmax(-1, dtype=torch.float32)
            sums.append(logprobs.gather(1, wanted[start:end, None]).sum().item())
        return sums
