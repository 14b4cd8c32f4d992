"""One HTTP request, from its arrival to the end of its reply."""

import asyncio
from collections import Counter
from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from starlette.types import Send

from vllm_dllm.frontend.origin import Origin
from vllm_dllm.frontend.report import Report
from vllm_dllm.frontend.server.metrics import Bill


@dataclass
class Exchange:
    """What vLLM's routes have no way to pass along, on the way in and on the way out.

    A request may hold several prompts, and each prompt may have several answers.
    """

    origin: Origin | None = None
    """Set once vLLM has parsed the body."""
    bill: Bill | None = None
    """None where there is no HTTP server, as in `vllm run-batch`."""
    tenant: Any = None
    """A `Tenant`, if an alias lists the request's key."""
    path: str = ""
    field_names: Collection[str] | None = None
    """Of the body as it was sent. vLLM's parser marks some defaults as sent."""
    send: Send | None = None
    """It writes to the reply."""
    model_name: str = ""
    """As the reply gives it."""
    only_scores: bool = False
    """It reads logprobs, so an answer that is aborted leaves it with nothing to reply."""

    admissions: list[asyncio.Task[Any]] = field(default_factory=list)
    """One for each prompt, in order. Each gives the request that the engine will get."""
    admitted_early: asyncio.Task[Any] | None = None
    """The admission of a prompt that vLLM has yet to pass to `generate`."""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Its prompts are admitted one at a time, so that they never take every thread."""

    reports: dict[int, Report] = field(default_factory=dict)
    """Of the finished answers, by the index of their choice."""
    canvases: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Those that no chunk has carried yet, by the index of their choice."""
    prediction_usage: Counter[str] = field(default_factory=Counter)
    prompt_lengths: list[int] = field(default_factory=list)
    suffix_length: int = 0
    failure: int | None = None
    """The status of an error that an answer ended with, which a stream's own status cannot show."""

    async def admitted(self) -> None:
        """Raises the refusal of the first prompt that has one."""
        for admission in self.admissions:
            await admission

    def close(self) -> None:
        for admission in self.admissions:
            admission.cancel()


current_exchange: ContextVar[Exchange | None] = ContextVar("current_exchange", default=None)
"""That of the request which this task is handling, on a server of a diffusion model."""
