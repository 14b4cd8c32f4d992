"""What a user asks to have scored, checked and tokenised."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from vllm_dllm.config.traits import ModelTraits

Text = str | Sequence[int] | Sequence[Mapping[str, Any]]
BOUND, LEFT_TO_RIGHT = "bound", "left_to_right"
DEFAULT_SAMPLES, MAX_SAMPLES, MAX_GUIDANCE = 128, 4096, 100


class Method(NamedTuple):
    name: str
    samples: int
    seed: int
    guidance: float


class Pair(NamedTuple):
    prompt: list[int]
    continuation: list[int]
    closing: Sequence[int] = ()  # the model's `closing_ids`

    @property
    def tokens(self) -> list[int]:
        return [*self.prompt, *self.continuation, *self.closing]

    @property
    def positions(self) -> range:
        """Those of the continuation."""
        return range(len(self.prompt), len(self.prompt) + len(self.continuation))


def checked_method(model: ModelTraits, name: Any, samples: Any, seed: Any, guidance: Any) -> Method:
    if name is None:
        name = BOUND if model.bidirectional else LEFT_TO_RIGHT
    if name not in (BOUND, LEFT_TO_RIGHT):
        raise ValueError(f"method must be {BOUND} or {LEFT_TO_RIGHT}, not {name!r:.80}.")
    if name == LEFT_TO_RIGHT and model.bidirectional:
        raise ValueError(f"{LEFT_TO_RIGHT} needs a block-causal model. This one has only {BOUND}.")
    if name == BOUND and model.pattern.is_causal_model:
        raise ValueError(f"This model has only {LEFT_TO_RIGHT}, which is its exact likelihood.")
    if not _is_integer(samples) or not 1 <= samples <= MAX_SAMPLES:
        raise ValueError(
            f"samples must be an integer from 1 to {MAX_SAMPLES}, not {samples!r:.80}."
        )
    if not _is_integer(seed):
        raise ValueError(f"seed must be an integer, not {seed!r:.80}.")
    if not isinstance(guidance, Real) or not 0 <= float(guidance) <= MAX_GUIDANCE:
        raise ValueError(
            f"guidance must be a number from 0 to {MAX_GUIDANCE}, not {guidance!r:.80}."
        )
    if guidance and not model.bidirectional:
        raise ValueError("guidance needs a bidirectional model. This one is block-causal.")
    return Method(name, int(samples), int(seed) % 2**64, float(guidance))


def encode_pairs(
    prompts: Any, continuations: Any, tokenizer: Any, model: ModelTraits
) -> list[Pair]:
    """One prompt may stand for all."""
    heads = [*map(model.left_open, _encode(prompts, "prompts", tokenizer, model.vocab_size))]
    tails = _encode(continuations, "continuations", tokenizer, model.vocab_size)
    if len(heads) == 1:
        heads *= len(tails)
    if len(heads) != len(tails):
        raise ValueError(
            f"There are {len(heads)} prompts and {len(tails)} continuations. "
            "Give one prompt for each continuation, or one for all."
        )
    if model.start_id is not None:
        heads = [head or [model.start_id] for head in heads]
    if not all(heads):
        raise ValueError("A prompt is empty, and this tokenizer has no token to start a text with.")
    return [Pair(*texts, model.closing_ids) for texts in zip(heads, tails, strict=True)]


def _encode(texts: Any, name: str, tokenizer: Any, vocab_size: int) -> list[list[int]]:
    texts = _as_list(texts)
    if not isinstance(texts, list) or (texts and _is_part_of_one(texts[0])):
        texts = [texts]
    encoded = []
    for index, text in enumerate(map(_as_list, texts)):
        if isinstance(text, str):
            text = tokenizer.encode(text, add_special_tokens=name == "prompts")
        elif name == "prompts" and isinstance(text, list) and text and isinstance(text[0], Mapping):
            chat = tokenizer.apply_chat_template(text, tokenize=False, add_generation_prompt=True)
            text = tokenizer.encode(chat, add_special_tokens=False)
        if not isinstance(text, list) or not all(map(_is_integer, text)):
            raise ValueError(f"{name}[{index}] must be text or token ids, not {text!r:.80}.")
        if strays := [token for token in text if not 0 <= token < vocab_size]:
            raise ValueError(
                f"{name}[{index}] holds the token id {strays[0]}, and the model's ids run from "
                f"0 to {vocab_size - 1}."
            )
        encoded.append([int(token) for token in text])
    return encoded


def _as_list(value: Any) -> Any:
    """Arrays, tensors and tuples become lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return (
        list(value) if isinstance(value, Sequence) and not isinstance(value, str | bytes) else value
    )


def _is_part_of_one(item: Any) -> bool:
    """A token or a message, and so no whole text."""
    return _is_integer(item) or isinstance(item, Mapping)


def _is_integer(value: Any) -> bool:
    return type(value) is int or isinstance(value, np.integer)
