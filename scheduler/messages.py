"""vLLM's two per-step messages, with the fields that denoising adds."""

from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from vllm_dllm.scheduler.windows import Window

Message = TypeVar("Message")


@dataclass
class WindowedOutput(SchedulerOutput):
    windows: dict[str, Window[int]] = field(default_factory=dict)


@dataclass
class DenoisedOutput(ModelRunnerOutput):
    progress: list[list[int]] = field(default_factory=list)
    """The fields of a `Progress`, for each of `req_ids`."""
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    """How often each event happened, by policy."""
    notes: dict[str, dict[str, list[Any]]] = field(default_factory=dict)
    """What the step adds to the reports of the requests that asked for one."""


def extend(message: Any, subclass: type[Message], **added: Any) -> Message:
    return subclass(**{f.name: getattr(message, f.name) for f in fields(message)}, **added)
