"""What decoding needs to know about a model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelTraits:
    bidirectional: bool
    """Every position sees the whole canvas. Otherwise attention is block-causal."""
    shifted: bool
    """Row `i - 1` predicts position `i`. Otherwise row `i` does."""
    mask_id: int
    end_ids: tuple[int, ...]
    vocab_size: int
    """Rows of the output head."""
    tokenizer_size: int
    """Ids from here up have no token, and are never drawn."""
