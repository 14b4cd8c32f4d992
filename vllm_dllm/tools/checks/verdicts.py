"""A row of `vllm-dllm check`'s table, and how a check is kept from ending the others."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple, TypeVar

import torch

T = TypeVar("T")

# The usual difference between two logprobs that rounding alone can explain.
LOGPROB_TOLERANCE = {torch.float32: 0.002, torch.float16: 0.05, torch.bfloat16: 0.25}


class Verdict(NamedTuple):
    result: str
    detail: str

    @classmethod
    def of(cls, passed: bool, detail: str) -> "Verdict":
        return cls("pass" if passed else "FAIL", detail)

    @classmethod
    def skipped(cls, reason: str) -> "Verdict":
        return cls("skipped", reason)

    @classmethod
    def crashed(cls, error: Exception) -> "Verdict":
        return cls.of(False, f"it did not run: {' '.join(str(error).split()) or repr(error):.200}")

    @property
    def failed(self) -> bool:
        return self.result == "FAIL"


def isolated(device: torch.device, check: Callable[[], T]) -> T:
    """On a GPU, in a process of its own: a fault there fails all that its process does later."""
    if device.type == "cpu":
        return check()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(check).result()
