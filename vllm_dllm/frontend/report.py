"""What a request with `report=true` learns about its own decoding."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Canvas(NamedTuple):
    """What is not final of the open block. It follows the answer's final tokens."""

    start: int  # how many of those there are
    token_ids: list[int | None]  # None is a mask
    pending: list[bool]  # the policy may still change that token


@dataclass
class Report:
    """How one answer was decoded."""

    forward_passes: int = 0
    """Every pass that had rows of this request: prefill chunks and verifications too."""
    fixed_at: list[int] = field(default_factory=list)
    """For each token of the answer, the denoising step that last wrote it, from 0. It is -1
    for the fixed text of `blanks`."""
    canvas: Canvas | None = None
    """With `live`: the open block after the latest step."""
    frames: list[dict[str, Any]] = field(default_factory=list)
    """The block after each step, if the engine was started with `trace`."""
    drafts: int = 0
    """Tokens that were put to verification."""
    accepted_drafts: int = 0
    remasks: int = 0
    """How often a filled position was masked again."""
    rows: int = 0
    """Those of all its passes that it asked for, or that gave it a step."""
    refreshes: int = 0
    """Steps from a stale cache that were discarded for a pass over the whole canvas."""
    guesses: int = 0
    """Later steps that lookahead ran early."""
    accepted_guesses: int = 0
    """Those of them that proved right, and so cost no pass."""
    acceptance_histogram: list[int] = field(default_factory=list)
    """Entry j counts the verifications that accepted j drafts."""
    prediction_length: int = 0
    predicted: list[bool] = field(default_factory=list)
    """With a prediction: for each token of the answer, whether it was in that."""

    @property
    def accepted_prediction_tokens(self) -> int:
        return sum(self.predicted)

    @property
    def rejected_prediction_tokens(self) -> int:
        return self.prediction_length - self.accepted_prediction_tokens

    @property
    def prediction_usage(self) -> dict[str, int]:
        """Under OpenAI's names, if there was a prediction."""
        if not self.prediction_length:
            return {}
        return {
            "accepted_prediction_tokens": self.accepted_prediction_tokens,
            "rejected_prediction_tokens": self.rejected_prediction_tokens,
        }

    @property
    def verifications(self) -> int:
        return sum(self.acceptance_histogram)

    def extend(self, news: Mapping[str, Any], answer_length: int) -> None:
        self.forward_passes, self.rows = news["forward_passes"], news["rows"]
        self.fixed_at += news.get("fixed_at", [])
        self.predicted += news.get("predicted", [])
        self.prediction_length = news.get("prediction_length", 0)
        # A stop can fall inside a step's tokens.
        del self.fixed_at[answer_length:], self.predicted[answer_length:]
        self.frames += news.get("frames", [])
        if (cells := news.get("canvas")) is not None:
            self.canvas = Canvas(answer_length, [c[0] for c in cells], [c[1] for c in cells])
        for step in news.get("events", []):
            self.remasks += step["remasks"]
            self.refreshes += step["refreshes"]
            self.guesses += step["guesses"]
            self.accepted_guesses += step["accepted_guesses"]
            if step["verifications"]:
                self._count_verification(step["drafts"], step["accepted_drafts"])

    def _count_verification(self, drafts: int, accepted: int) -> None:
        self.drafts += drafts
        self.accepted_drafts += accepted
        self.acceptance_histogram += [0] * (drafts + 1 - len(self.acceptance_histogram))
        self.acceptance_histogram[accepted] += 1

    def to_json(self) -> dict[str, Any]:
        """The server's `decoding_report`."""
        return {
            "forward_passes": self.forward_passes,
            "fixed_at": self.fixed_at,
            "verifications": self.verifications,
            "drafts": self.drafts,
            "accepted_drafts": self.accepted_drafts,
            "remasks": self.remasks,
            "rows": self.rows,
            "refreshes": self.refreshes,
            "guesses": self.guesses,
            "accepted_guesses": self.accepted_guesses,
            **self.prediction_usage,
        }

    def to_dict(self) -> dict[str, Any]:
        """The server's `metrics.speculative_decoding`. vLLM calls this, and requires its keys."""
        return {
            "forward_passes": self.forward_passes,
            "fixed_at": self.fixed_at,
            "mean_acceptance_length": len(self.fixed_at) / max(1, self.forward_passes),
            "num_spec_steps": self.forward_passes,
            "acceptance_histogram": self.acceptance_histogram,
            "draft_acceptance_rate": self.accepted_drafts / max(1, self.drafts),
            "num_accepted_draft_tokens": self.accepted_drafts,
            "num_draft_tokens": self.drafts,
            "num_spec_tokens": max(0, len(self.acceptance_histogram) - 1),
            "num_verified_draft_tokens": self.drafts,
        }


def find_report(completion_output: Any) -> Report | None:
    """A report takes the place of `spec_decode_metrics`, vLLM's one record for each answer."""
    report = completion_output.spec_decode_metrics
    return report if isinstance(report, Report) else None


def report_of(completion_output: Any) -> Report:
    """The report of one answer, such as `llm.generate(...)[0].outputs[0]`."""
    if hasattr(completion_output, "outputs"):
        raise TypeError("report_of takes one answer. Pass an item of this request's `outputs`.")
    if (report := find_report(completion_output)) is None:
        raise ValueError(
            "This answer has no report. Ask a diffusion model for one, with "
            'SamplingParams(extra_args={"report": True}).'
        )
    return report
