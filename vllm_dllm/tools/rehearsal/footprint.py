"""What a model would take of a card, and how many kernels its head would launch."""

from dataclasses import dataclass

from vllm_dllm.tools.rehearsal.cards import MIB, OUTSIDE_TORCH, Card
from vllm_dllm.tools.rehearsal.engine import Rehearsal, rehearsal_of
from vllm_dllm.tools.rehearsal.passes import run_passes


@dataclass(frozen=True)
class Memory:
    """In MiB. With the allowance `OUTSIDE_TORCH`, they add up to the card's memory."""

    weights: int
    tables: int  # all else that lasts: ours, and vLLM's few buffers
    graphs: int  # their pool
    scratch: int  # kept free for eager work, with vLLM's margin of 1 GiB or more
    kv_cache: int


@dataclass(frozen=True)
class Footprint:
    model: str
    card: str
    head_kernels: int  # in a pass of one greedy request
    mib: Memory


def footprint_of(model: str, card: Card) -> Footprint:
    """`model` is one of `REHEARSED`, under the defaults of `vllm serve`. Call it in a new process,
    where vLLM has chosen no platform. That process can then run no other engine."""
    with rehearsal_of(model, card) as rehearsal:
        return measure(model, rehearsal)


def measure(model: str, rehearsal: Rehearsal) -> Footprint:
    kernels = max(count for _, count in run_passes(rehearsal, "plain").head_launches)
    return Footprint(model, rehearsal.device.card.name, kernels, memory_of(rehearsal))


def memory_of(rehearsal: Rehearsal) -> Memory:
    allocator, weights = rehearsal.device.allocator, rehearsal.runner.model_memory_usage
    graphs = sum(size for pool, size in allocator.pools.items() if pool is not None)
    sizes = weights, allocator.allocated - weights, graphs, allocator.mapped
    weights, tables, graphs, cache = (size // MIB for size in sizes)
    scratch = (allocator.total - OUTSIDE_TORCH) // MIB - weights - tables - graphs - cache
    return Memory(weights, tables, graphs, scratch, cache)
