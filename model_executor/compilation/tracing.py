"""Turn a program into a graph of torch calls, for any count of windows.

A trace runs the program's Python once, on tensors that have no data. So it takes every program that
a CUDA graph can hold, however its source is written.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv


class Trace(NamedTuple):
    graph: GraphModule
    """It takes a tensor with one row for each window, and then the `tables`."""
    tables: list[Tensor]  # all that the program reads or writes
    examples: list[Tensor]  # of the graph's arguments, with no data
    mode: FakeTensorMode

    @property
    def constants(self) -> list[Tensor]:
        """The numbers of the program's source that the graph holds as tensors."""
        nodes = (node for node in self.graph.graph.nodes if node.op == "get_attr")
        return [getattr(self.graph, node.target) for node in nodes]

    def serves(self, count: int) -> bool:
        """False if the program's Python or the compiler has assumed that the count is another."""
        size: Any = self.examples[0].size(0)
        if isinstance(size, int):
            return size == count
        symbol, shapes = size.node._expr, size.node.shape_env
        return count > 1 and all(guard.expr.subs(symbol, count) for guard in shapes.guards)


def _scatter_(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """The same writes by index. Inductor fuses those, but not a scatter of int64 or bool."""
    places = [torch.arange(size, device=index.device) for size in index.shape]
    places = list(torch.meshgrid(places, indexing="ij"))
    places[dim] = index
    return target.index_put_(tuple(places), source[tuple(map(slice, index.shape))])


_REWRITES = {
    torch.ops.aten.scatter_.src: _scatter_,
    torch.ops.aten.scatter.src: lambda target, *rest: _scatter_(target.clone(), *rest),
}


def windows_like(count: int) -> Tensor:
    """The graph's first argument. It has no element, and only says how many windows there are."""
    return torch.empty(count, 0, device="cpu")


def trace(program: Callable[[int], None], count: int) -> Trace:
    """`program` takes its count of windows. The compiler will tune it for this `count`."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    windows = mode.from_tensor(windows_like(count), static_shapes=False)

    def run(windows: Tensor) -> tuple[()]:
        program(windows.size(0))
        return ()

    graph = make_fx(run, _REWRITES, "symbolic", _allow_non_fake_inputs=True)(windows)
    tables = _tables_to_arguments(graph)
    with mode:
        examples = [
            torch.empty_strided(table.shape, table.stride(), dtype=table.dtype, device=table.device)
            for table in tables
        ]
    return Trace(graph, tables, [windows, *examples], mode)


def _tables_to_arguments(module: GraphModule) -> list[Tensor]:
    """The trace holds them as constants, which the compiler would take never to change."""
    graph, tables = module.graph, list[Tensor]()
    arguments, lifted = dict[int, Node](), set[str]()
    (last,) = graph.find_nodes(op="placeholder")
    for node in [node for node in graph.nodes if node.op == "get_attr"]:
        table = getattr(module, node.target)
        if all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users):
            continue  # a number in the program's source
        if id(table) not in arguments:
            with graph.inserting_after(last):
                last = arguments[id(table)] = graph.placeholder(f"table_{len(tables)}")
            tables.append(table)
        node.replace_all_uses_with(arguments[id(table)])
        graph.erase_node(node)
        lifted.add(node.target)
    for name in lifted:  # or the compiler would copy them with the graph
        delattr(module, name)
    module.recompile()
    return tables
