"""Every place where we reach into vLLM because it has no extension point.

Each patch leaves other models alone. tests/test_patches.py fails if a target moves.
"""

import argparse
from functools import wraps
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.serve.engine.serving import BaseServing
from vllm.model_executor.models.registry import ModelRegistry, _LazyRegisteredModel, _ModelInfo
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.sampling_params import RequestOutputKind
from vllm.transformers_utils.config import _CONFIG_REGISTRY
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.output_processor import RequestState
from vllm.v1.metrics.loggers import StatLoggerManager

from vllm_dllm import admission, flags
from vllm_dllm.metrics import DecodingMetrics
from vllm_dllm.model_executor.config import decoding_defaults
from vllm_dllm.model_executor.families import FAMILIES
from vllm_dllm.model_executor.hf_configs import CONFIG_CLASSES
from vllm_dllm.report import Report
from vllm_dllm.scheduler.tally import KEY


def apply() -> None:
    _register_configs()
    _inspect_models_in_process()
    _add_flags()
    _check_requests()
    _check_streams_early()
    _take_suffix()
    _attach_reports()
    _export_metrics()


def _register_configs() -> None:
    """Only classes in this table win over a checkpoint's code under --trust-remote-code."""
    for config_class in CONFIG_CLASSES:
        _CONFIG_REGISTRY[config_class.model_type] = config_class


class _InspectedInProcess(_LazyRegisteredModel):
    def inspect_model_cls(self) -> _ModelInfo:
        from vllm.platforms import current_platform

        if current_platform.is_cpu():
            return _ModelInfo.from_model_cls(self.load_model_cls())
        return super().inspect_model_cls()


def _inspect_models_in_process() -> None:
    """vLLM imports itself again in a subprocess to keep CUDA untouched. The host has no CUDA."""
    for architecture in FAMILIES:
        lazy = ModelRegistry.models[architecture]
        ModelRegistry.models[architecture] = _InspectedInProcess(lazy.module_name, lazy.class_name)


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
        checked = admission.check_params(params, defaults, self.tokenizer)
        request = process_inputs(self, request_id, prompt, params, *args, **kwargs)
        admission.admit(request, checked, defaults, self.vllm_config)
        return request

    InputProcessor.process_inputs = process_and_admit


def _check_streams_early() -> None:
    """vLLM checks a streamed request after it has sent status 200. This call comes before."""
    log_inputs = BaseServing._log_inputs

    @wraps(log_inputs)
    def log_and_check(
        self: BaseServing, request_id: str, inputs: Any, params: Any, *args: Any, **kwargs: Any
    ) -> None:
        log_inputs(self, request_id, inputs, params, *args, **kwargs)
        streamed = getattr(params, "output_kind", None) == RequestOutputKind.DELTA
        if streamed and self.model_config.architecture in FAMILIES:
            self.engine_client.input_processor.process_inputs(
                request_id, inputs, params, ("generate",)
            )

    BaseServing._log_inputs = log_and_check


def _take_suffix() -> None:
    """The public hook can only fold a suffix into the prompt. Ours follows the answer."""
    render_completion = OnlineRenderer.render_completion

    @wraps(render_completion)
    async def render_with_suffix_as_option(
        self: OnlineRenderer, request: Any, **kwargs: Any
    ) -> Any:
        if request.suffix is not None and self.model_config.architecture in FAMILIES:
            request.vllm_xargs = {**(request.vllm_xargs or {}), "suffix": request.suffix}
            request.suffix = None
        return await render_completion(self, request, **kwargs)

    OnlineRenderer.render_completion = render_with_suffix_as_option


def _attach_reports() -> None:
    """vLLM sends its own record with the engine's last output, which a stop string preempts."""
    make_request_output = RequestState.make_request_output

    @wraps(make_request_output)
    def make_with_report(
        self: RequestState,
        new_token_ids: Any,
        pooling_output: Any,
        finish_reason: Any,
        stop_reason: Any,
        kv_transfer_params: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        reported = kv_transfer_params and KEY in kv_transfer_params
        if reported:
            self.spec_decode_metrics = self.spec_decode_metrics or Report()
            self.spec_decode_metrics.extend(
                kv_transfer_params[KEY], self.detokenizer.num_output_tokens()
            )
            kv_transfer_params = None
        usual = new_token_ids, pooling_output, finish_reason, stop_reason, kv_transfer_params
        output = make_request_output(self, *usual, *args, **kwargs)
        if reported and output is not None:
            output.outputs[0].spec_decode_metrics = self.spec_decode_metrics
        return output

    RequestState.make_request_output = make_with_report


def _export_metrics() -> None:
    """A stat logger plugin would override --disable-log-stats for every model."""
    initialise, record = StatLoggerManager.__init__, StatLoggerManager.record

    @wraps(initialise)
    def initialise_with_ours(
        self: StatLoggerManager, vllm_config: Any, *args: Any, **kwargs: Any
    ) -> None:
        initialise(self, vllm_config, *args, **kwargs)
        if decoding_defaults(vllm_config):
            self.decoding_metrics = DecodingMetrics(vllm_config.model_config.served_model_name)

    @wraps(record)
    def record_with_ours(
        self: StatLoggerManager, scheduler_stats: Any, *args: Any, **kwargs: Any
    ) -> None:
        if KEY in (getattr(scheduler_stats, "ec_connector_stats", None) or ()):
            counts = scheduler_stats.ec_connector_stats[KEY]
            scheduler_stats.ec_connector_stats = None
            self.decoding_metrics.record(kwargs.get("engine_idx") or 0, counts)
        record(self, scheduler_stats, *args, **kwargs)

    StatLoggerManager.__init__, StatLoggerManager.record = initialise_with_ours, record_with_ours
