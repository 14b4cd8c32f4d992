"""The engine that a command runs on."""

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from vllm_dllm.checkpoints import ALL_NAMES, TOY_ARGUMENTS, checkpoint_path
from vllm_dllm.frontend.flags import with_decoding


def parse_engine_flags(flags: Sequence[str]) -> dict[str, Any]:
    """Flags that a command does not know are vLLM's. Returns those that were given."""
    from vllm import EngineArgs
    from vllm.plugins import load_general_plugins
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    if not flags:
        return {}
    load_general_plugins()  # ours adds --decoding-config, and nothing has loaded it yet
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm-dllm", usage="see --help"))
    given, usual = (EngineArgs.from_cli_args(parser.parse_args(f)) for f in (list(flags), []))
    names = (field.name for field in fields(EngineArgs))
    return {n: getattr(given, n) for n in names if getattr(given, n) != getattr(usual, n)}


def engine_arguments(model: str, given: Mapping[str, Any]) -> dict[str, Any]:
    args = {"model": model, "use_tqdm_on_load": model not in ALL_NAMES}
    if model in ALL_NAMES:
        args |= {"model": str(checkpoint_path(model)), **TOY_ARGUMENTS}
    if {**args, **given}.get("kv_cache_memory_bytes"):
        # It no longer sizes the cache, but vLLM starts only if this share of the card is free.
        args["gpu_memory_utilization"] = 0.1
    return {**args, **given}


def with_our_decoding(
    args: Mapping[str, Any], keys: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Even with no keys, this asks for our decoding of a model that vLLM also serves."""
    additional_config = with_decoding(args.get("additional_config", {}), keys or {})
    return {**args, "additional_config": additional_config}


@contextmanager
def running_engine(
    model: str, decoding: Mapping[str, Any] | None = None, is_ours: bool = True, **args: Any
) -> Iterator[Any]:
    """An `LLM` in this process, whose memory is free again afterwards."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.exceptions import VLLMValidationError

    args = engine_arguments(model, args)
    if is_ours:
        args = with_our_decoding(args, decoding)
    llm = None
    try:
        llm = LLM(**args)
        yield llm
    except VLLMValidationError as error:  # such as a prompt that is too long
        raise ValueError(str(error)) from None
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
            vars(llm).clear()  # the caller may still hold it
        gc.unfreeze()
        cleanup_dist_env_and_memory()
