"""vLLM's two per-step messages, each with the one field that denoising adds."""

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


def extend(message: Any, subclass: type[Message], **added: Any) -> Message:
    return subclass(**{f.name: getattr(message, f.name) for f in fields(message)}, **added)
