"""What a request with `report=true` learns about its own decoding."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Report:
    """It takes the place of vLLM's `spec_decode_metrics`, the one per-answer record it has."""

    forward_passes: int = 0
    """Every pass that had rows of this request: prefill chunks and verifications too."""
    fixed_at: list[int] = field(default_factory=list)
    """For each token of the answer, the denoising step that last wrote it, from 0."""
    frames: list[dict[str, Any]] = field(default_factory=list)
    """The block after each step, if the engine was started with `trace`."""

    def extend(self, news: Mapping[str, Any], answer_length: int) -> None:
        self.forward_passes = news["forward_passes"]
        self.fixed_at += news.get("fixed_at", [])
        del self.fixed_at[answer_length:]  # a stop can fall inside a step's tokens
        self.frames += news.get("frames", [])

    def to_dict(self) -> dict[str, Any]:
        """The server's `metrics.speculative_decoding`, whose schema requires the other keys."""
        return {
            "forward_passes": self.forward_passes,
            "fixed_at": self.fixed_at,
            "mean_acceptance_length": len(self.fixed_at) / max(1, self.forward_passes),
            "num_spec_steps": self.forward_passes,
            "acceptance_histogram": [],
            "draft_acceptance_rate": 0.0,
            "num_accepted_draft_tokens": 0,
            "num_draft_tokens": 0,
            "num_spec_tokens": 0,
            "num_verified_draft_tokens": 0,
        }
