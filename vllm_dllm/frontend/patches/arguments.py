"""Patches to vLLM's command line."""

import argparse
import copy
from functools import wraps
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.common import startup

from vllm_dllm.decoding.api_keys import hide_keys
from vllm_dllm.decoding.defaults import decoding_defaults
from vllm_dllm.frontend import flags
from vllm_dllm.frontend.startup.checkpoint import identity_of, is_ours
from vllm_dllm.frontend.startup.config_hook import check_cache_dtype, split_decoding
from vllm_dllm.frontend.startup.takeover import takeover_overrides
from vllm_dllm.model_executor import graph_mode
from vllm_dllm.model_executor.formats.hf_configs import file_edits

_MOST_CONDITIONED = 128  # more requests than a card's cache holds, at a few thousand tokens each


def apply() -> None:
    _add_flags()
    _keep_keys_out_of_the_log()
    _identify_the_checkpoint()
    _fit_the_context_in_a_pass()
    _check_the_graph_mode()


def _add_flags() -> None:
    """Add --decoding and --decoding-config.

    Only a platform can add a flag, and on a GPU the platform is not ours. This relies on vLLM
    loading plugins before it builds a parser. Delete it when a general plugin can add flags.
    """
    add_cli_args, from_cli_args = EngineArgs.add_cli_args, EngineArgs.from_cli_args.__func__

    @wraps(add_cli_args)
    def add_with_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        flags.add_flags(parser := add_cli_args(parser))
        return parser

    @wraps(from_cli_args)
    def read_with_flags(cls: type, args: argparse.Namespace) -> EngineArgs:
        engine_args = from_cli_args(cls, args)
        engine_args.command_line = args
        if (keys := flags.decoding_keys(args)) is not None:
            engine_args.additional_config = flags.with_decoding(engine_args.additional_config, keys)
        return engine_args

    EngineArgs.add_cli_args = staticmethod(add_with_flags)
    EngineArgs.from_cli_args = classmethod(read_with_flags)


def _keep_keys_out_of_the_log() -> None:
    """vLLM logs its arguments, and hides only its own keys. Ours can be in `additional_config`.

    This relies on that module looking the function up each time. Delete it when a plugin can name
    a secret argument.
    """
    redact = startup.redact_sensitive_args
    startup.redact_sensitive_args = wraps(redact)(lambda args: hide_keys(redact(args)))


def _identify_the_checkpoint() -> None:
    """Let the decoding keys bear on the model's config.

    They say whether we take over a model that vLLM also serves, and they can name its family. A
    model's config hook sees neither them, nor --kv-cache-dtype as it was given, nor the server's
    flags, and it runs too late for `hf_overrides`. Delete this when a model has a hook that gets
    all the arguments first.
    """
    create = EngineArgs.create_model_config

    @wraps(create)
    def create_and_identify(self: EngineArgs) -> Any:
        edits = file_edits.set(self.hf_overrides if isinstance(self.hf_overrides, dict) else {})
        try:
            model_config = create(self)
        finally:
            file_edits.reset(edits)
        asked = isinstance(self.additional_config, dict) and "decoding" in self.additional_config
        if overrides := takeover_overrides(model_config, asked):
            taken = copy.copy(self)
            taken.hf_overrides = overrides
            model_config = create(taken)
        if is_ours(model_config):
            _, server = split_decoding(self.additional_config)
            identity_of(model_config, server.get("family"))
            check_cache_dtype(self.kv_cache_dtype, model_config)
            flags.enforce_tool_schemas(getattr(self, "command_line", None))
        elif asked:
            raise ValueError(
                "--decoding and a decoding config are for the diffusion models that vllm-dllm "
                f"knows, and {self.model} is not one: its architecture is "
                f"{model_config.architecture}."
            )
        return model_config

    EngineArgs.create_model_config = create_and_identify


def _fit_the_context_in_a_pass() -> None:
    """Raise an unset --max-num-batched-tokens to the context of a bidirectional model.

    Its prompt cannot be prefilled in chunks. Also lower an unset --max-num-seqs for a model that
    keeps a soft embedding for each position of each request's block. A model's config hook runs
    after this call has filled in the defaults, so it cannot tell those from the operator's choice.
    Delete this when a model can state its own.
    """
    set_defaults = EngineArgs._set_default_max_num_seqs_and_batched_tokens_args

    @wraps(set_defaults)
    def set_defaults_that_fit(
        self: EngineArgs, usage_context: Any, model_config: Any, *args: Any, **kwargs: Any
    ) -> None:
        rows, requests = self.max_num_batched_tokens, self.max_num_seqs
        set_defaults(self, usage_context, model_config, *args, **kwargs)
        if not is_ours(model_config):
            return
        pattern = identity_of(model_config).family.pattern
        if rows is None and pattern.bidirectional:
            context = model_config.max_model_len
            self.max_num_batched_tokens = max(self.max_num_batched_tokens, context)
        if requests is None and pattern.self_conditions:
            self.max_num_seqs = min(self.max_num_seqs, _MOST_CONDITIONED)

    EngineArgs._set_default_max_num_seqs_and_batched_tokens_args = set_defaults_that_fit


def _check_the_graph_mode() -> None:
    """A model's config hook runs before vLLM settles the mode, so it cannot see the result.

    The worker checks again, so this only saves the wait for the weights. Delete it when a model has
    a hook that runs last.
    """
    create = EngineArgs.create_engine_config

    @wraps(create)
    def create_and_check(self: EngineArgs, *args: Any, **kwargs: Any) -> Any:
        config = create(self, *args, **kwargs)
        if decoding_defaults(config):
            graph_mode.check(config)
        return config

    EngineArgs.create_engine_config = create_and_check
