"""What we patch in vLLM. A failure here means that upstream has moved."""

import inspect
import logging
import pkgutil
import sys
from dataclasses import fields

import pytest
import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import builtin_platform_plugins, current_platform
from vllm.transformers_utils.config import _CONFIG_REGISTRY
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.metrics.stats import SchedulerStats

from tests.support import ROOT
from tests.support.copies import write_causal_copy
from tests.support.processes import run_in_new_process
from vllm_dllm import cpu, plugin
from vllm_dllm.config.moved_hooks import moved_patches
from vllm_dllm.config.vllm_hooks import CPU_PATCHES, PLUGIN_PATCHES, ROUTE_PATCHES, ROUTING
from vllm_dllm.frontend import patches
from vllm_dllm.frontend.patches.server import patch_routes
from vllm_dllm.model_executor.formats.hf_configs import SDARConfig

PATCHES, WRAPPERS = "vllm_dllm/frontend/patches/", (classmethod, staticmethod)
on_cpu = pytest.mark.skipif(not current_platform.is_cpu(), reason="the CPU platform is not in use")


@pytest.fixture(autouse=True)
def loaded():
    vllm.plugins.load_general_plugins()
    patch_routes()


def patched_methods():
    """Every method of a class of vLLM that a patch has replaced, by `Class.method`."""
    found = {}
    for name, module in list(sys.modules.items()):
        for owner in list(vars(module).values()) if name.startswith("vllm.") else ():
            if issubclass(type(owner), type) and owner.__module__ == name:
                for method, value in vars(owner).items():
                    function = value.__func__ if type(value) in WRAPPERS else value
                    if inspect.isfunction(function) and PATCHES in function.__code__.co_filename:
                        found[f"{owner.__name__}.{method}"] = function
    return found


def test_each_patched_method_keeps_the_parameters_that_its_patch_reads():
    every = PLUGIN_PATCHES | ROUTE_PATCHES
    listed = {path.partition(":")[2] for path in every}
    assert patched_methods().keys() == {name for name in listed if "." in name}
    assert list(moved_patches(every)) == []


def test_an_early_admission_passes_on_all_that_vllm_would():
    """What else `process_inputs` takes is of no use for a prompt that a route has rendered."""
    names = list(inspect.signature(InputProcessor.process_inputs).parameters)
    assert set(names[5:]) - set(ROUTING) == {"arrival_time", "tokenization_kwargs", "resumable"}


def test_every_patch_is_on_the_porting_page():
    page = (ROOT / "docs/porting.md").read_text()
    modules = [f"{module.name}.py" for module in pkgutil.iter_modules(patches.__path__)]
    assert [name for name in (*modules, *patched_methods()) if f"`{name}`" not in page] == []


def test_the_tables_and_fields_that_we_borrow_exist():
    assert _CONFIG_REGISTRY["sdar"] is SDARConfig
    assert "kv_transfer_params" in EngineCoreOutput.__struct_fields__
    assert "ec_connector_stats" in {field.name for field in fields(SchedulerStats)}
    assert vllm.ModelRegistry.models["DreamModel"].inspect_model_cls().is_text_generation_model


def test_other_models_keep_their_config_and_refuse_our_flag(smollm):
    config = EngineArgs(model=str(smollm)).create_engine_config()
    assert config.scheduler_config.scheduler_cls is None and config.additional_config == {}
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    args = EngineArgs.from_cli_args(
        parser.parse_args(["--model", str(smollm), "--decoding", "asrd"])
    )
    with pytest.raises(ValueError, match="are for the diffusion models that vllm-dllm knows"):
        args.create_engine_config()


def test_a_causal_model_still_gives_the_tokens_of_transformers(tmp_path):
    folder = write_causal_copy(tmp_path / "causal")
    script = f"""
import torch, transformers, vllm
llm = vllm.LLM({str(folder)!r}, dtype="float32", max_model_len=64, max_num_seqs=2)
params = vllm.SamplingParams(temperature=0, max_tokens=8, extra_args={{"decoding": "ignored"}})
(ours,) = llm.generate("The capital of France is", params)
model = transformers.AutoModelForCausalLM.from_pretrained({str(folder)!r}, dtype=torch.float32)
theirs = model.generate(torch.tensor([ours.prompt_token_ids]), max_new_tokens=8, do_sample=False)
assert ours.prompt_token_ids + list(ours.outputs[0].token_ids) == theirs[0].tolist()
assert len(set(ours.outputs[0].token_ids)) > 4
narrow = vllm.SamplingParams(top_k=3, top_p=1e-6, max_tokens=8)
(sampled,) = llm.generate("The capital of France is", narrow)
assert sampled.outputs[0].token_ids == ours.outputs[0].token_ids
"""
    run_in_new_process(script, VLLM_ENABLE_V1_MULTIPROCESSING="1")


@on_cpu
def test_a_causal_model_in_this_process_asks_for_the_interpreter(smollm):
    with pytest.raises(ValueError, match="set TRITON_INTERPRET=1 before Python starts"):
        vllm.LLM(str(smollm), dtype="float32", max_model_len=64)


@on_cpu
def test_the_cpu_platform_refuses_draft_tokens(smollm):
    drafts = {"method": "ngram", "num_speculative_tokens": 2}
    with pytest.raises(ValueError, match="does not run draft tokens"):
        EngineArgs(model=str(smollm), speculative_config=drafts).create_engine_config()


@pytest.mark.parametrize("claimant", ["cuda", "cpu"])
def test_the_cpu_platform_yields_to_a_gpu_and_to_vllms_cpu_build(monkeypatch, claimant):
    monkeypatch.setitem(builtin_platform_plugins, claimant, lambda: "some.Platform")
    assert cpu.detect() is None


@on_cpu
def test_the_cpu_platform_replaces_kernels_that_exist_and_bounds_its_cache(smollm):
    from vllm_dllm.cpu.bookkeeping import STAND_INS

    assert STAND_INS.keys() <= {path.replace(":", ".") for path in CPU_PATCHES}
    assert list(moved_patches(CPU_PATCHES)) == []
    config = EngineArgs(model=str(smollm), max_model_len=512).create_engine_config()
    assert config.cache_config.kv_cache_memory_bytes == 256 << 20


def test_an_unsupported_vllm_gets_one_message_and_no_patch(monkeypatch):
    messages, before = [], InputProcessor.process_inputs
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    monkeypatch.setattr(
        logging.getLogger("vllm.dllm"), "warning", lambda m, *a: messages.append(m % a)
    )
    plugin.register.__wrapped__()
    assert len(messages) == 1 and "needs vLLM 0.36.0, and this is 0.99.0" in messages[0]
    assert InputProcessor.process_inputs is before and cpu.detect() is None
