"""Replay a policy's step from a CUDA graph. A step is hundreds of tiny kernels.

Each policy has its own graphs, by padded batch size and block width, so any mix of
policies is a few replays.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor

from vllm_dllm.policies.base import Block, Prediction
from vllm_dllm.policies.options import Options

Program = Callable[..., list[Tensor]]
Replay = Callable[[], list[Tensor]]
Record = Callable[[Program, Sequence[Tensor]], Replay]

# Requests choose their block widths, so the shapes are not bounded. The rest run eagerly.
MAX_GRAPHS = 48


def cuda_recorder() -> Record:
    pool = torch.cuda.graph_pool_handle()

    def record(program: Program, buffers: Sequence[Tensor]) -> Replay:
        program(*(buffer.clone() for buffer in buffers))  # a capture cannot load kernels
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            outputs = program(*buffers)

        def replay() -> list[Tensor]:
            graph.replay()
            return outputs

        return replay

    return record


@dataclass
class _Recording:
    buffers: list[Tensor]
    replay: Replay
    answers: dict[tuple[str, str | None], float]  # what the policy asked of the host's options

    def suits(self, shape: tuple[int, int], options: Options) -> bool:
        same = (options._ask(*question) == answer for question, answer in self.answers.items())
        return self.buffers[0].shape == shape and all(same)


def _tensors(block: Block) -> list[Tensor]:
    own = [value for name, value in vars(block).items() if name != "state"]
    return [*own, *vars(block.state).values()]


def _assign(block: Block, tensors: Sequence[Tensor]) -> Block:
    own = [name for name in vars(block) if name != "state"]
    vars(block).update(zip(own, tensors, strict=False))
    block.state = SimpleNamespace(**dict(zip(vars(block.state), tensors[len(own) :], strict=True)))
    return block


class RecordedSteps:
    def __init__(
        self, advance: Callable[[Block, Prediction, Options], Tensor], record: Record
    ) -> None:
        self._advance, self._record = advance, record
        self.recordings: list[_Recording] = []

    def __call__(self, block: Block, prediction: Prediction, options: Options) -> Tensor:
        count, width = block.tokens.shape
        shape = 1 << (count - 1).bit_length(), width
        recording = next((r for r in self.recordings if r.suits(shape, options)), None)
        if recording is None and len(self.recordings) >= MAX_GRAPHS:
            return self._advance(block, prediction, options)

        inputs = [*_tensors(block), *vars(prediction).values(), options._device]
        padded = torch.arange(shape[0], device=block.tokens.device).clamp_(max=count - 1)
        if recording is None:
            recording = self._recorded(block, options, [tensor[padded] for tensor in inputs])
        for tensor, buffer in zip(inputs, recording.buffers, strict=True):
            torch.index_select(tensor, 0, padded, out=buffer)
        outcome, *updated = (output[:count] for output in recording.replay())
        _assign(block, updated)
        return outcome

    def _recorded(self, like: Block, options: Options, buffers: list[Tensor]) -> _Recording:
        size, answers = len(_tensors(like)), {}

        def program(*tensors: Tensor) -> list[Tensor]:
            block = _assign(Block(**vars(like)), tensors[:size])
            own_options = Options(options._declared, options._host, tensors[-1])
            outcome = self._advance(block, Prediction(*tensors[size:-1]), own_options)
            answers.update(own_options._answers)
            return [outcome, *_tensors(block)]

        self.recordings.append(_Recording(buffers, self._record(program, buffers), answers))
        return self.recordings[-1]
