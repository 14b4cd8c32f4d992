"""What we patch or override in vLLM. A failure here means that upstream has moved."""

import inspect
import logging
import subprocess
import sys
from dataclasses import fields

import pytest
import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.generate.beam_search.offline import BeamSearchOfflineMixin
from vllm.entrypoints.openai.models.serving import OpenAIModelRegistry, OpenAIServingModels
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.serve.engine.serving import BaseServing
from vllm.platforms import builtin_platform_plugins, current_platform
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.transformers_utils.config import _CONFIG_REGISTRY
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.output_processor import RequestState
from vllm.v1.metrics.loggers import StatLoggerManager
from vllm.v1.metrics.stats import SchedulerStats

from vllm_dllm import cpu, plugin
from vllm_dllm.model_executor.formats.hf_configs import SDARConfig
from vllm_dllm.patches.server import patch_routes

CAUSAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def loaded():
    vllm.plugins.load_general_plugins()
    patch_routes()


@pytest.mark.parametrize(
    ("owner", "method", "leading"),
    [
        (InputProcessor, "process_inputs", "self request_id prompt params"),
        (BeamSearchOfflineMixin, "beam_search", "self prompts"),
        (OpenAIModelRegistry, "__init__", "self model_config base_model_paths"),
        (OpenAIServingModels, "model_name", "self"),
        (BaseServing, "_check_model", "self request"),
        (AsyncLLM, "generate", "self prompt sampling_params"),
        (AsyncLLM, "shutdown", "self"),
        (
            OpenAIServingResponses,
            "_generate_with_builtin_tools",
            "self request_id engine_input sampling_params",
        ),
        (
            EngineArgs,
            "_set_default_max_num_seqs_and_batched_tokens_args",
            "self usage_context model_config",
        ),
        (OnlineRenderer, "render_completion", "self request"),
        (
            RequestState,
            "make_request_output",
            "self new_token_ids pooling_output finish_reason stop_reason kv_transfer_params",
        ),
        (StatLoggerManager, "__init__", "self vllm_config"),
        (StatLoggerManager, "record", "self scheduler_stats iteration_stats"),
        (EngineArgs, "add_cli_args", "parser"),
        (EngineArgs, "from_cli_args", "args"),
        (EngineArgs, "create_engine_config", "self"),
    ],
)
def test_a_patched_method_keeps_its_signature(owner, method, leading):
    patched = getattr(owner, method)
    assert patched.__code__.co_filename.count("vllm_dllm/patches/")
    assert " ".join(inspect.signature(patched).parameters).startswith(leading)


@pytest.mark.parametrize(
    "method",
    [
        "_enqueue_waiting_request",
        "_reserve_prefill_lookahead",
        "_next_waiting_queue",
        "_preempt_request",
        "_free_request",
    ],
)
def test_the_scheduler_still_calls_the_private_methods_that_we_override(method):
    assert f"self.{method}(" in inspect.getsource(Scheduler)


def test_the_tables_and_fields_that_we_borrow_exist():
    assert _CONFIG_REGISTRY["sdar"] is SDARConfig
    assert "kv_transfer_params" in EngineCoreOutput.__struct_fields__
    assert "ec_connector_stats" in {field.name for field in fields(SchedulerStats)}
    assert vllm.ModelRegistry.models["DreamModel"].inspect_model_cls().is_text_generation_model


def test_other_models_keep_their_config_and_refuse_our_flag():
    config = EngineArgs(model=CAUSAL_MODEL).create_engine_config()
    assert config.scheduler_config.scheduler_cls is None and config.additional_config == {}
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    args = EngineArgs.from_cli_args(
        parser.parse_args(["--model", CAUSAL_MODEL, "--decoding", "asrd"])
    )
    with pytest.raises(ValueError, match="--decoding is for diffusion models"):
        args.create_engine_config()


def test_a_causal_model_still_gives_the_tokens_of_transformers():
    script = f"""
import torch, transformers, vllm
llm = vllm.LLM({CAUSAL_MODEL!r}, dtype="float32", max_model_len=64, max_num_seqs=2)
params = vllm.SamplingParams(temperature=0, max_tokens=5, extra_args={{"decoding": "ignored"}})
(ours,) = llm.generate("The capital of France is", params)
model = transformers.AutoModelForCausalLM.from_pretrained({CAUSAL_MODEL!r}, dtype=torch.float32)
theirs = model.generate(torch.tensor([ours.prompt_token_ids]), max_new_tokens=5, do_sample=False)
assert ours.prompt_token_ids + list(ours.outputs[0].token_ids) == theirs[0].tolist()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("claimant", ["cuda", "cpu"])
def test_the_cpu_platform_yields_to_a_gpu_and_to_vllms_cpu_build(monkeypatch, claimant):
    monkeypatch.setitem(builtin_platform_plugins, claimant, lambda: "some.Platform")
    assert cpu.detect() is None


@pytest.mark.skipif(not current_platform.is_cpu(), reason="the CPU platform is not in use")
def test_the_host_replaces_kernels_that_exist_and_bounds_its_cache():
    from vllm_dllm.cpu.bookkeeping import STAND_INS

    for name in STAND_INS:
        module, _, kernel = name.rpartition(".")
        assert hasattr(__import__(module, fromlist=[kernel]), kernel)
    config = EngineArgs(model=CAUSAL_MODEL, max_model_len=512).create_engine_config()
    assert config.cache_config.kv_cache_memory_bytes == 256 << 20


def test_an_unsupported_vllm_gets_one_message_and_no_patch(monkeypatch):
    messages, before = [], InputProcessor.process_inputs
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    monkeypatch.setattr(
        logging.getLogger("vllm.dllm"), "warning", lambda m, *a: messages.append(m % a)
    )
    plugin.register.__wrapped__()
    assert len(messages) == 1 and "needs vLLM 0.35.0, and this is 0.99.0" in messages[0]
    assert InputProcessor.process_inputs is before and cpu.detect() is None


def test_policies_and_kernels_need_no_vllm():
    imports = "import vllm_dllm.testing, vllm_dllm.kernels.attention_triton"
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules['vllm'] = None; {imports}"], check=True
    )
