"""Tables of records for the compiled loops, each described by one dataclass.

The dataclass gives NumPy the record's fields and gives mypy their names. A generic one also serves
by column, with an array or a tensor in each field.
"""

import inspect
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, Protocol, TypeVar, overload

import numpy as np

from vllm_dllm.model_executor.compiled import compiled
from vllm_dllm.scheduler.geometry import N

R = TypeVar("R")
_NUMBERS: dict[Any, type] = {N: np.int64, int: np.int64, bool: np.int64, float: np.float64}


class Records(Protocol[R]):
    """An array of `record_type(R)`. An item is a view, so setting its field writes the array."""

    @overload
    def __getitem__(self, index: int) -> R: ...
    @overload
    def __getitem__(self, index: slice | np.ndarray) -> "Records[R]": ...
    def __setitem__(self, index: int, record: R) -> None: ...
    def __iter__(self) -> Iterator[R]: ...
    def __len__(self) -> int: ...
    def copy(self) -> "Records[R]": ...
    def view(self, dtype: type | np.dtype) -> np.ndarray: ...


def record_type(described_by: Any) -> np.dtype:
    """It has each field and each property of that dataclass that is a number."""
    types = {field.name: field.type for field in fields(described_by)}
    for name, member in inspect.getmembers(described_by, lambda each: isinstance(each, property)):
        types[name] = member.fget.__annotations__["return"]
    numbers = [(name, _NUMBERS[kind]) for name, kind in types.items() if kind in _NUMBERS]
    return np.dtype((np.record, numbers))


def as_records(dtype: np.dtype, *items: R) -> Records[R]:
    """A field that an item lacks is 0."""
    names = dtype.names or ()
    records: Any = np.array([tuple(getattr(i, name, 0) for name in names) for i in items], dtype)
    return records


@compiled
def copy_of(records: Records[R], index: int) -> R:
    return records[index : index + 1].copy()[0]
