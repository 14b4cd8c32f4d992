"""The kinds of option that a policy can declare, and their values in a batch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

Value = bool | int | float | str


class Option(ABC):
    default: Any

    @abstractmethod
    def parse(self, value: Any) -> Value | None:
        """The value as users mean it, or None if it is not valid."""

    @abstractmethod
    def describe(self) -> str:
        """The valid values, for an error message."""

    def encode(self, value: Any) -> float:
        return float(value)

    def decode(self, column: Tensor) -> Tensor:
        return column


@dataclass(frozen=True)
class Number(Option):
    default: float
    low: float = -1e6
    high: float = 1e6
    exclude_low: bool = False

    def parse(self, value: Any) -> float | None:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            return None
        # Options are float32 on the device, where a tiny number is 0.
        low = self.low + 1e-30 if self.exclude_low else self.low
        return number if low <= number <= self.high else None

    def describe(self) -> str:
        return f"a number in {'(' if self.exclude_low else '['}{self.low:g}, {self.high:g}]"


@dataclass(frozen=True)
class Integer(Option):
    default: int
    low: int = 0
    high: int = 1_000_000

    def parse(self, value: Any) -> int | None:
        number = Number(self.default, self.low, self.high).parse(value)
        return int(number) if number is not None and number.is_integer() else None

    def describe(self) -> str:
        return f"an integer from {self.low} to {self.high}"

    def decode(self, column: Tensor) -> Tensor:
        return column.long()


@dataclass(frozen=True)
class Flag(Option):
    default: bool

    def parse(self, value: Any) -> bool | None:
        spellings = {"true": True, "1": True, "false": False, "0": False}
        return spellings.get(str(value).strip().lower().removesuffix(".0"))

    def describe(self) -> str:
        return "true or false"

    def decode(self, column: Tensor) -> Tensor:
        return column > 0


class Choice(Option):
    """One of a few names. The first is the default."""

    def __init__(self, *names: str) -> None:
        self.names, self.default = names, names[0]

    def parse(self, value: Any) -> str | None:
        name = value.strip().lower() if isinstance(value, str) else None
        return name if name in self.names else None

    def describe(self) -> str:
        return f"one of {', '.join(self.names)}"

    def encode(self, value: Any) -> float:
        return self.names.index(value)


class Options:
    """The options of a batch of requests: `options.threshold` is a [requests, 1] tensor."""

    def __init__(
        self,
        declared: Mapping[str, Option],
        host: np.ndarray,
        device: Tensor,
        answers: dict[tuple[str, str | None], float] | None = None,
    ) -> None:
        """`host` and `device` hold the same [requests, options] values."""
        self._declared, self._host = declared, host
        self._column = {name: i for i, name in enumerate(declared)}
        self._columns = device.split(1, dim=1)
        # What `any_chose` and `largest` returned. A graph captured now serves only batches for
        # which they would return no more.
        self._answers = {} if answers is None else answers

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_") or name not in self._column:
            raise AttributeError(f"The policy declares no option {name!r}.")
        value = self.__dict__[name] = self._declared[name].decode(self._columns[self._column[name]])
        return value

    def chose(self, name: str, choice: str) -> Tensor:
        """[requests, 1]: which requests set the option `name` to `choice`."""
        return torch.eq(getattr(self, name), self._declared[name].encode(choice))

    def any_chose(self, name: str, choice: str) -> bool:
        """Known without reading the device, so a policy can skip work that no one wants."""
        return bool(self._ask(name, choice))

    def largest(self, name: str) -> float:
        """Known without reading the device, so it can size a tensor or a loop."""
        return self._ask(name, None)

    def _ask(self, name: str, choice: str | None) -> float:
        self._answers[name, choice] = largest_value(self._declared, self._host, name, choice)
        return self._answers[name, choice]


def largest_value(
    declared: Mapping[str, Option], values: np.ndarray, name: str, choice: str | None
) -> float:
    """The largest value of the option `name` in [requests, options] `values`. With a `choice`, it
    is 1 if any request chose that, and 0 if none did."""
    column = values[:, list(declared).index(name)]
    if choice is not None:
        column = column == declared[name].encode(choice)
    return float(column.max())
