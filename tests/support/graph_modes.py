"""The graph mode that each of several starts gets under vLLM's CUDA platform, or its refusal."""

import json
import sys

import vllm.platforms

from tests.support.cuda_config import H100
from vllm_dllm.checkpoints import checkpoint_path


def mode_of(model, attention_support="ALWAYS", **args):
    from vllm import EngineArgs
    from vllm.v1.attention.backend import AttentionCGSupport

    from vllm_dllm.model_executor import graph_mode

    try:
        config = EngineArgs(model=str(model), **args).create_engine_config()
        if attention_support != "ALWAYS":  # what the worker does once it has built its attention
            support = AttentionCGSupport[attention_support]
            config.compilation_config.resolve_cudagraph_mode_and_sizes(support, "ours")
            graph_mode.check(config)
    except ValueError as refusal:
        return str(refusal).partition(",")[0]
    return config.compilation_config.cudagraph_mode.name


def main(causal):
    vllm.platforms.current_platform = H100()
    from tests.support.shortcuts import take_shortcuts

    take_shortcuts()
    toy, piecewise = checkpoint_path("tiny-sdar"), {"cudagraph_mode": "PIECEWISE"}
    uncompiled = piecewise | {"mode": 0}
    full = {"cudagraph_mode": "FULL"}
    no_sizes = {
        "prefill_cudagraph_capture_token_sizes": [],
        "decode_cudagraph_capture_request_sizes": [],
    }
    modes = {
        "unset": mode_of(toy),
        "chosen": mode_of(toy, compilation_config=piecewise),
        "eager": mode_of(toy, compilation_config=piecewise, enforce_eager=True),
        "no sizes": mode_of(toy, compilation_config=no_sizes),
        "chosen at -O0": mode_of(toy, compilation_config=full, optimization_level=0),
        "lowered": mode_of(toy, compilation_config=uncompiled),
        "lowered for attention": mode_of(toy, "UNIFORM_BATCH"),
        "another model, lowered": mode_of(causal, compilation_config=uncompiled),
    }
    print(json.dumps(modes))


if __name__ == "__main__":
    main(sys.argv[1])
