"""In place of CUDA's graphs. A graph notes the buffers that it used, and a replay checks them."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from vllm_dllm.tools.rehearsal.device import Device, Trace
from vllm_dllm.tools.rehearsal.faults import MovedBuffer


class Graph:
    """In place of `torch.cuda.CUDAGraph`."""

    @contextmanager
    def capturing(self, pool: Hashable, stream: object, device: Device) -> Iterator[None]:
        """In place of `torch.cuda.graph`, which also empties the cache."""
        self._device = device
        device.allocator.empty_cache()
        with _traced(device, pool) as self.captured:
            yield
        device.captures.add(self.captured)

    def replay(self) -> None:
        """This computes nothing, which suits the backbone: all its tensors are hollow."""
        check_buffers(self.captured, self._device)
        self._device.kernels.update(self.captured.kernels)

    def replay_with_values(self, program: Callable[[], None]) -> None:
        """Run the captured `program` again, which must do just what it did then."""
        with _traced(self._device, self.captured.pool) as now:
            program()
        for number in self.captured.buffers.keys() ^ now.buffers.keys():
            name = (self.captured.buffers | now.buffers)[number]
            raise MovedBuffer(f"A graph's program now has a {name} at another address.")


def check_buffers(captured: Trace, device: Device) -> None:
    for number, name in captured.buffers.items():
        if number not in device.buffers:
            raise MovedBuffer(f"A graph uses a {name}, which was freed after its capture.")


@contextmanager
def _traced(device: Device, pool: Hashable) -> Iterator[Trace]:
    device.trace = Trace(pool, first_own=device.next_number())
    try:
        yield device.trace
    finally:
        device.trace = None
