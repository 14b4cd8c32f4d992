"""Patches to vLLM's command line."""

import argparse
from functools import wraps
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from vllm_dllm.config.engine import decoding_defaults
from vllm_dllm.frontend import flags


def apply() -> None:
    _add_flags()


def _add_flags() -> None:
    """Only a platform can add a flag, and on a GPU the platform is not ours."""
    add_cli_args, from_cli_args = EngineArgs.add_cli_args, EngineArgs.from_cli_args.__func__
    create_engine_config = EngineArgs.create_engine_config

    @wraps(add_cli_args)
    def add_with_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        flags.add_flags(parser := add_cli_args(parser))
        return parser

    @wraps(from_cli_args)
    def read_with_flags(cls: type, args: argparse.Namespace) -> EngineArgs:
        engine_args = from_cli_args(cls, args)
        if keys := flags.decoding_keys(args):
            engine_args.additional_config = flags.with_decoding(engine_args.additional_config, keys)
            engine_args.has_decoding_flags = True
        return engine_args

    @wraps(create_engine_config)
    def create_if_flags_apply(self: EngineArgs, *args: Any, **kwargs: Any) -> Any:
        config = create_engine_config(self, *args, **kwargs)
        if hasattr(self, "has_decoding_flags") and decoding_defaults(config) is None:
            raise ValueError(f"--decoding is for diffusion models, and {self.model} is not one.")
        return config

    EngineArgs.add_cli_args = staticmethod(add_with_flags)
    EngineArgs.from_cli_args = classmethod(read_with_flags)
    EngineArgs.create_engine_config = create_if_flags_apply
