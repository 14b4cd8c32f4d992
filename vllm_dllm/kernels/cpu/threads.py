"""Compile a kernel, and run it on torch's own OpenMP threads.

A pool of Numba's would compete with those threads, which spin between torch's calls, and would not
survive vLLM's fork. A kernel takes bare addresses, since making an array of a tensor costs more
than a small kernel does. So its caller must check every size and stride.
"""

import ctypes
import hashlib
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import llvmlite.binding
import numba
import torch
from numba import types
from numba.extending import intrinsic, register_jitable

# The annotations of a kernel's parameters, beside `int` and `float`.
Values = Annotated[Any, "a pointer to the launch's dtype"]
Floats = Annotated[Any, "a pointer to float32"]
Ints = Annotated[Any, "a pointer to int32"]
Longs = Annotated[Any, "a pointer to int64"]

DTYPES = {torch.float32: types.float32, torch.bfloat16: types.uint16}
THREADED_WORK = 1 << 15  # on fewer numbers than this, waking the threads costs more than it saves

_OPENMP = ctypes.CDLL(torch._C.__file__)
_run_on_threads = _OPENMP.GOMP_parallel  # LLVM's and Intel's OpenMP have it too
_run_on_threads.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
_run_on_threads.restype = None

# Numba's cache misses edits outside a function's own file. A digest in the name catches them.
_HERE = Path(__file__).parent
_SOURCES = (
    *sorted(_HERE.glob("*.py")),
    _HERE.parent / "attention.py",
    _HERE.parent / "statistics.py",
)
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]


def _from_openmp(name: str) -> Any:
    address = ctypes.cast(getattr(_OPENMP, name), ctypes.c_void_p).value
    llvmlite.binding.add_symbol(f"vllm_dllm_{name}", address)
    return types.ExternalFunction(f"vllm_dllm_{name}", types.int32())


thread_number, thread_count = map(_from_openmp, ("omp_get_thread_num", "omp_get_num_threads"))
inlined = register_jitable(forceinline=True, error_model="numpy", _nrt=False)
"""Marks a kernel, or a function that kernels call."""


@inlined
def own_share(count: int) -> range:
    """This thread's run of `range(count)`."""
    thread, threads = thread_number(), thread_count()
    return range(count * thread // threads, count * (thread + 1) // threads)


@intrinsic
def is_given(_: Any, pointer: Any) -> Any:
    """A launch passes 0 for a tensor that it leaves out."""
    return types.boolean(pointer), lambda _, b, __, v: b.icmp_unsigned("!=", v[0], v[0].type(None))


def launch(kernel: Callable[..., None], dtype: torch.dtype, work: int, *arguments: float) -> None:
    """Every thread runs `kernel(*arguments)`. `work` is about how many numbers they handle."""
    address, pack, _ = _compiled(kernel, dtype)
    # OpenMP would end the threads that a smaller team leaves idle, so it is all or one.
    threads = torch.get_num_threads() if work >= THREADED_WORK else 1
    _run_on_threads(address, pack(*arguments), threads, 0)


@cache
def _compiled(kernel: Any, dtype: torch.dtype) -> tuple[int, Callable[..., bytes], Any]:
    """The machine code's address, what packs its arguments, and the owner of that code."""
    pointees = {Values: DTYPES[dtype], Floats: types.float32, Ints: types.int32, Longs: types.int64}
    kinds = {name: types.CPointer(pointee) for name, pointee in pointees.items()}
    kinds |= {int: types.int64, float: types.float64}
    annotations = [kind for name, kind in kernel.__annotations__.items() if name != "return"]

    def entry(arguments: Any) -> None:
        kernel(*arguments[0])

    # Each dtype has its own files, since two processes that add to one index can mix its entries.
    entry.__qualname__ = f"{kernel.__name__}_{DTYPES[dtype]}_{_DIGEST}"
    signature = types.void(types.CPointer(types.Tuple([kinds[kind] for kind in annotations])))
    code = numba.cfunc(signature, cache=True)(entry)
    layout = "".join("d" if kind is float else "q" for kind in annotations)
    return code.address, struct.Struct(layout).pack, code
