"""What the scheduler and the worker tell each other, beyond vLLM's own fields."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.outputs import ModelRunnerOutput


class ProgressColumns(NamedTuple):
    """Where each request stands after a pass. Every field has one entry for each of `req_ids`."""

    rows: list[int]  # of its window, less lookahead's. 0 if the request sat the pass out
    step: list[int]  # the number of its last denoising step, from 0
    kept: list[int]  # the keys before this position stay cached, so the next window starts here
    next_rows: list[int]  # of its next window


@dataclass
class DenoisedOutput(ModelRunnerOutput):
    progress: ProgressColumns = ProgressColumns([], [], [], [])  # noqa: RUF009  (it is never changed)
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    """How often each event happened, by `stats_key`."""
    notes: dict[str, dict[str, list[Any]]] = field(default_factory=dict)
    """What the step adds to the reports of the requests that asked for one."""
    assumed: dict[str, list[int]] = field(default_factory=dict)
    """For each constrained request, the tokens that its next pass's guesses or drafts would assume.
    The scheduler checks them, and answers in `GrammarOrders.approved`."""
    scored: dict[str, int] = field(default_factory=dict)
    """How many rows each request ran that scored text in this pass."""
    failed: dict[str, str] = field(default_factory=dict)
    """Why each of these requests could not run. They are not among `req_ids`."""
    missed_graphs: bool = False
    """Some of the step ran from Python, although the engine has graphs."""

    def add_undenoised(self, req_id: str, tokens: list[int]) -> None:
        """Add a request that had no step, to every list in which vLLM looks it up by its index."""
        self.req_ids.append(req_id)
        self.sampled_token_ids.append(tokens)
        if self.logprobs is not None:
            self.logprobs.cu_num_generated_tokens.append(0)


class Repair(NamedTuple):
    """Replaces what a request has decoded from `valid_end` on."""

    valid_end: int  # the tokens before this position stand
    forced: list[int]  # and these follow them


@dataclass
class GrammarOrders:
    """What the scheduler tells the worker about the constrained requests of a pass. It takes the
    place of vLLM's GrammarOutput."""

    repairs: dict[str, Repair] = field(default_factory=dict)
    bitmasks: dict[str, np.ndarray] = field(default_factory=dict)
    """The tokens allowed at the first open position, for each request under repair."""
    approved: dict[str, int] = field(default_factory=dict)
    """Up to this position, the tokens that a request's guesses assume satisfy its constraint."""
    ended: list[str] = field(default_factory=list)
    """Requests that finished after the pass was scheduled, and must be left out of it."""
