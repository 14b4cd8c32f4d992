"""Run the suites that were asked for, and print their results side by side."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from vllm_dllm.config.hardware import describe_hardware, has_native_bfloat16, torch_device
from vllm_dllm.tools.bench import llama_cpp
from vllm_dllm.tools.bench.gpu.published import SHAPES
from vllm_dllm.tools.bench.gpu.suite import Scale
from vllm_dllm.tools.bench.measure import Result, in_own_process
from vllm_dllm.tools.bench.scratch import REQUESTS, measure_scratch
from vllm_dllm.tools.bench.suites import Suites
from vllm_dllm.tools.cli.bench_gpu import run_shape
from vllm_dllm.tools.cli.bench_kernels import run_kernels
from vllm_dllm.tools.tables import print_table

SUITES = (
    "bundled",
    "policies",
    "bidirectional",
    "block-causal",
    "blanks",
    "lookahead",
    "scaling",
    "scoring",
    "scratch",
    "kernels",
    "gpu",
)
LAYERS = 24


def _shown(result: Result, ours: Result) -> dict[str, str]:
    def per_token(count: int | None) -> str:
        return "" if count is None else f"{count / result.tokens:.2f}"

    first = result.first_token_seconds
    return {
        "workload": result.workload if result is ours else "",
        "runner": result.runner,
        "tokens/s": f"{result.tokens_per_second:.{0 if result.tokens_per_second > 99 else 2}f}",
        "ours / this": ""
        if result is ours
        else f"{ours.tokens_per_second / result.tokens_per_second:.2f}",
        "first token, s": "" if first is None else f"{first:.2f}",
        "passes/token": per_token(result.forward_passes),
        "rows/token": per_token(result.rows),
        "peak MiB": f"{result.peak_mib:.0f}" if result.peak_mib else "",
        "model/logits/policy/host, %": "/".join(f"{100 * s:.1f}" for s in result.shares.values()),
    }


def run(args: argparse.Namespace) -> int:
    if unknown := [name for name in args.suites if name not in SUITES]:
        raise ValueError(f"Unknown suite {unknown[0]!r}. Valid suites: {', '.join(SUITES)}.")
    names = args.suites or SUITES
    if "gpu" in names and torch_device().type != "cuda":
        if args.suites:
            raise ValueError("The suite 'gpu' needs a GPU, and torch finds none.")
        names = [name for name in names if name != "gpu"]
        print("Left out the suite 'gpu': torch finds no GPU.")
    layers = args.layers or LAYERS
    dtype = torch.bfloat16 if torch.cuda.is_available() or has_native_bfloat16() else torch.float32
    setup = {"hardware": describe_hardware(), "dtype": str(dtype), "layers": layers}
    record: dict[str, Any] = {"version": 1, **setup, "rows": []}
    print(f"{setup['hardware']}; {dtype}; real shapes have {layers} layers.")
    print("Tokens are those returned, or scored.", end=" ")
    print("Passes and rows are summed over requests.\n", flush=True)
    with TemporaryDirectory() as workspace:
        suites = Suites(Path(workspace), layers, dtype)
        for name in names:
            if name == "gpu":
                shapes = args.shape or SHAPES
                record["gpu"] = [run_shape(shape, args.layers, dtype, Scale()) for shape in shapes]
                continue
            if name == "kernels":
                record |= run_kernels()
                continue
            if name == "scratch":
                mib = record["scratch_mib"] = in_own_process(measure_scratch, dtype)
                print(f"The sampler's scratch memory at {REQUESTS} requests: {mib:.0f} MiB.\n")
                continue
            results = list(getattr(suites, name.replace("-", "_"))())
            record["rows"] += [{"suite": name, **asdict(result)} for result in results]
            engines = [result for result in results if result.runner == "vllm-dllm"]
            print_table(
                [_shown(r, e) for e in engines for r in results if r.workload == e.workload]
            )
            if name == "bidirectional" and not llama_cpp.is_available():
                print(f"Left out llama.cpp: it needs {llama_cpp.PROGRAM} and the bench extra.\n")
    if args.json:
        args.json.write_text(json.dumps(record, indent=2) + "\n")
    return int(any(shape["failures"] for shape in record.get("gpu", ())))
