"""Every place where we reach into vLLM because it has no extension point.

Each patch leaves other models alone. tests/test_patches.py fails if a target moves.
"""

import argparse
from functools import wraps
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.config import _CONFIG_REGISTRY
from vllm.v1.engine.input_processor import InputProcessor

from vllm_dllm import admission, flags
from vllm_dllm.model_executor.config import decoding_defaults
from vllm_dllm.model_executor.hf_configs import CONFIG_CLASSES


def apply() -> None:
    _register_configs()
    _add_flags()
    _check_requests()


def _register_configs() -> None:
    """Only classes in this table win over a checkpoint's code under --trust-remote-code."""
    for config_class in CONFIG_CLASSES:
        _CONFIG_REGISTRY[config_class.model_type] = config_class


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
            others = engine_args.additional_config
            engine_args.additional_config = others | {"decoding": others.get("decoding", {}) | keys}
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


def _check_requests() -> None:
    """The public hook, a logits processor's `validate_params`, sees no prompt and no config."""
    process_inputs = InputProcessor.process_inputs

    @wraps(process_inputs)
    def process_and_admit(
        self: InputProcessor, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        defaults = decoding_defaults(self.vllm_config)
        if defaults is None:
            return process_inputs(self, request_id, prompt, params, *args, **kwargs)
        values = admission.check_params(params, defaults)
        request = process_inputs(self, request_id, prompt, params, *args, **kwargs)
        admission.admit(request, values, defaults, self.vllm_config)
        return request

    InputProcessor.process_inputs = process_and_admit
