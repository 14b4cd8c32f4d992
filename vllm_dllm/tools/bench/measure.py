"""What is measured, and the instruments."""

import multiprocessing
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

T = TypeVar("T")


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[list[int]]
    new_tokens: int
    keys: dict[str, Any]
    to_the_limit: bool = True  # False stops at the end token
    repeats: int = 1  # of which the median counts
    clients: int | None = None  # each sends its next prompt when its last is answered


@dataclass
class Result:
    workload: str
    runner: str
    tokens: int
    seconds: float
    first_token_seconds: float | None = None
    forward_passes: int | None = None  # summed over requests
    rows: int | None = None
    peak_mib: float | None = None
    shares: dict[str, float] = field(default_factory=dict)
    """Of the time: model, logits, policy and host."""

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


class PassSize(NamedTuple):
    body_rows: int
    head_rows: int


def in_own_process(function: Callable[..., T], *args: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def now() -> float:
    """It waits for the GPU."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _resident_mib(entry: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(entry)) / 1024


def reset_peak() -> float:
    """Returns the MiB in use: the GPU's if there is one, else the process's."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated() / 2**20
    Path("/proc/self/clear_refs").write_text("5")
    return _resident_mib("VmRSS")


def peak_mib() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    return _resident_mib("VmHWM")


def seconds_of(program: Callable[[], object], repeats: int) -> float:
    """The mean of `repeats` runs. A GPU replays a graph, so that it does not wait for Python."""
    if torch.cuda.is_available():
        program()  # a capture cannot load a kernel
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            program()
        program = graph.replay
        program()
    started = now()
    for _ in range(repeats):
        program()
    return (now() - started) / repeats


@contextmanager
def wrapped(owner: Any, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls of the method go to `wrapper`, with the method as their first argument."""
    original, own = getattr(owner, method), method in vars(owner)
    setattr(owner, method, partial(wrapper, original))
    try:
        yield
    finally:
        setattr(owner, method, original) if own else delattr(owner, method)


class Stopwatch:
    """Times calls by part. On a GPU it uses events, so that it adds no wait."""

    def __init__(self) -> None:
        self._spans: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
        self._on_gpu = torch.cuda.is_available()

    def _mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def time(self, part: str, function: Callable[..., Any], *args: Any) -> Any:
        started = self._mark()
        result = function(*args)
        self._spans[part].append((started, self._mark()))
        return result

    def seconds(self, part: str) -> float:
        if self._on_gpu:
            return sum(start.elapsed_time(end) for start, end in self._spans[part]) / 1000
        return sum(end - start for start, end in self._spans[part])
