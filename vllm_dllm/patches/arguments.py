"""Patches to vLLM's command line."""

import argparse
from functools import wraps
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from vllm_dllm.config.engine import decoding_defaults
from vllm_dllm.frontend import flags
from vllm_dllm.model_executor.formats.families import FAMILIES


def apply() -> None:
    _add_flags()
    _fit_the_context_in_a_pass()


def _add_flags() -> None:
    """Add --decoding and --decoding-config.

    Only a platform can add a flag, and on a GPU the platform is not ours. This relies on vLLM
    loading plugins before it builds a parser. Delete it when a general plugin can add flags.
    """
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


def _fit_the_context_in_a_pass() -> None:
    """Raise an unset --max-num-batched-tokens to the context of a bidirectional model.

    Its prompt cannot be prefilled in chunks. A model's config hook runs after this call has
    filled in the default, so it cannot tell that from the operator's choice. Delete this when a
    model can state the least budget that it needs.
    """
    set_defaults = EngineArgs._set_default_max_num_seqs_and_batched_tokens_args

    @wraps(set_defaults)
    def set_defaults_that_fit(
        self: EngineArgs, usage_context: Any, model_config: Any, *args: Any, **kwargs: Any
    ) -> None:
        unset = self.max_num_batched_tokens is None
        set_defaults(self, usage_context, model_config, *args, **kwargs)
        family = FAMILIES.get(model_config.architecture)
        if unset and family and family.bidirectional:
            context = model_config.max_model_len
            self.max_num_batched_tokens = max(self.max_num_batched_tokens, context)

    EngineArgs._set_default_max_num_seqs_and_batched_tokens_args = set_defaults_that_fit
