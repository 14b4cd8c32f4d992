"""Carry a step's plans to the device in one upload, and its results back in one read.

A *program* is tensor code that reads only its *plan*, an array of integers, and tables that never
move. So a CUDA graph can hold it. A graph finds its plan through a cursor at the start of the
uploaded buffer, and moves that cursor on for the next graph.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Program = Callable[[Tensor], Tensor | None]
Replay = Callable[[], None]
Record = Callable[[Callable[[], None]], Replay]

# In int64s. 128 requests with blocks of 32 need 100,000, and 1,024 grammars' bitmasks 5 million.
BUFFER_SIZE = {"cpu": 1 << 21, "cuda": 1 << 23}
# The buffer starts with an offset into the plans, and one into the results. Each takes 16 bytes,
# since compiled code would copy a tensor that starts elsewhere.
_CURSORS = 4


class ProgramName(NamedTuple):
    policy: str
    kind: str  # embedding, step, check or guess
    width: int

    def __str__(self) -> str:
        return f"the {self.kind} of {self.policy} for blocks of {self.width}"


class Launch(NamedTuple):
    """One run of a program."""

    key: Hashable | None
    """Equal for launches that one graph can serve. None if no graph can."""
    program: Program
    plan: np.ndarray  # int64
    result_shape: tuple[int, ...] | None = None
    name: ProgramName | None = None
    """Of a policy's program. Launches of one name differ only in their count of windows, which is
    the length of their plan."""


class Launcher:
    """For a CPU, where a plan needs no upload. A step calls these methods in their order."""

    def upload(self, launches: Sequence[Launch]) -> None:
        self._launches, self._results = iter(launches), list[np.ndarray]()

    def run_next(self) -> None:
        launch = next(self._launches)
        if (result := launch.program(torch.from_numpy(launch.plan))) is not None:
            self._results.append(result.numpy())

    def read_back(self) -> None:
        """Starts the read. It does not wait."""

    def wait(self) -> None:
        """Any thread may call this, any number of times."""

    def results(self) -> list[np.ndarray]:
        """The results of the launches that have one, in order. They last until the next upload."""
        return self._results

    def missed_graph(self, launch: Launch) -> bool:
        return False

    def run_all(self, launches: Sequence[Launch]) -> None:
        """Run launches that belong to no pass, and wait for them."""
        self.upload(launches)
        for _ in launches:
            self.run_next()
        self.read_back()
        self.wait()


class _Buffer:
    """Pinned memory, and its twin on the device."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.host = torch.zeros(size, dtype=torch.long, pin_memory=device.type == "cuda")
        self.device, self.array = torch.zeros_like(self.host, device=device), self.host.numpy()
        # A slice would cost a torch call in every step. So these are made once, and a copy rounds
        # its size up to a power of two.
        sizes = [1 << bits for bits in range((size - 1).bit_length() + 1)]
        self._heads = [(self.host[:size], self.device[:size]) for size in sizes]

    def upload(self, size: int) -> None:
        host, device = self._heads[(size - 1).bit_length()]
        device.copy_(host, non_blocking=True)

    def read_back(self, size: int) -> None:
        host, device = self._heads[(size - 1).bit_length()]
        host.copy_(device, non_blocking=True)


class GraphLauncher(Launcher):
    """Replays a launch's graph if it has one, and runs its program if not."""

    def __init__(self, device: torch.device) -> None:
        self.graphs: dict[Hashable, Replay] = {}
        self.compiled: dict[Hashable, Replay] = {}
        """By key, what stands in for `run_at_cursor` in a graph, and until graphs are captured."""
        self._device, self._size, self._overflowed = device, BUFFER_SIZE[device.type], False
        self._plans, self._outputs = _Buffer(self._size, device), _Buffer(self._size, device)
        whole = self._plans.device
        self._plan_at, self._result_at, self._uploaded = whole[0:1], whole[2:3], whole[_CURSORS:]
        self._done = torch.cuda.Event() if device.type == "cuda" else None

    def capture(self, launch: Launch, record: Record) -> None:
        plain = partial(self.run_at_cursor, launch.program, launch.plan.shape)
        program = self.compiled.get(launch.key, plain)
        self.graphs[launch.key] = program
        self.run_all([launch])  # a warm-up, since no kernel can be compiled during a capture
        self.upload([launch])
        self.graphs[launch.key] = record(program)

    def upload(self, launches: Sequence[Launch]) -> None:
        plans, outputs = self._plans, self._outputs
        plan_size = _CURSORS + sum(launch.plan.size for launch in launches)
        result_size = sum(_result_size(launch) for launch in launches)
        graphs = self.graphs or self.compiled
        self._overflowed = max(plan_size, result_size) > self._size
        if self._overflowed:
            plans, outputs = _Buffer(plan_size, self._device), _Buffer(result_size, self._device)
            graphs = {}

        # Only graphs move the cursors, so the plans and results of eager launches go last.
        offsets, plan_at, result_at = {}, _CURSORS, 0
        for index in sorted(range(len(launches)), key=lambda i: launches[i].key not in graphs):
            launch, offsets[index] = launches[index], (plan_at, result_at)
            plans.array[plan_at : plan_at + launch.plan.size] = launch.plan.reshape(-1)
            plan_at, result_at = plan_at + launch.plan.size, result_at + _result_size(launch)
        plans.array[:_CURSORS] = 0
        plans.upload(plan_size)

        calls, self._results = [], []
        for index, launch in enumerate(launches):
            plan_at, result_at = offsets[index]
            result_slice = slice(result_at, result_at + _result_size(launch))
            eager = partial(
                _run_in_place, launch, plans.device, plan_at, outputs.device, result_slice
            )
            calls.append(graphs.get(launch.key, eager))
            if launch.result_shape:
                self._results.append(outputs.array[result_slice].reshape(launch.result_shape))
        self._calls, self._read = iter(calls), partial(outputs.read_back, max(1, result_size))

    def run_next(self) -> None:
        next(self._calls)()

    def read_back(self) -> None:
        self._read()
        if self._done:
            self._done.record()

    def wait(self) -> None:
        if self._done:
            self._done.synchronize()

    def missed_graph(self, launch: Launch) -> bool:
        return bool(self.graphs) and (self._overflowed or launch.key not in self.graphs)

    def run_at_cursor(self, program: Program, plan_shape: Sequence[int]) -> None:
        """All that a graph holds: take the next plan, run `program`, and append its result."""
        plan = self._uploaded.index_select(0, _advance(self._plan_at, math.prod(plan_shape)))
        if (result := program(plan.view(plan_shape))) is not None:
            indices = _advance(self._result_at, result.numel())
            self._outputs.device.index_copy_(0, indices, result.flatten())


def _result_size(launch: Launch) -> int:
    return math.prod(launch.result_shape) if launch.result_shape else 0


def _advance(cursor: Tensor, size: int) -> Tensor:
    """The `size` indices from `cursor` on. It moves `cursor` past them."""
    indices = cursor + torch.arange(size, device=cursor.device)
    cursor += size
    return indices


def _run_in_place(
    launch: Launch, plans: Tensor, at: int, outputs: Tensor, result_slice: slice
) -> None:
    # Triton compiles a kernel again for each new alignment, so the plan is copied out.
    plan = plans[at : at + launch.plan.size].clone()
    if (result := launch.program(plan.view(launch.plan.shape))) is not None:
        outputs[result_slice] = result.flatten()


def float_bits(values: np.ndarray | float) -> np.ndarray:
    """A plan is int64, so it carries a float as the bits of a float64. `floats` undoes this."""
    return np.asarray(values, np.float64).view(np.int64)


def floats(bits: Tensor) -> Tensor:
    return bits.view(torch.float64).float()
