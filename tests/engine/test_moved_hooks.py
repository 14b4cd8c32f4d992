"""A vLLM that has moved a hook, or changed the graph mode, stops a diffusion model by name."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from vllm.entrypoints.serve.engine.serving import BaseServing
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from tests.engine.test_startup import config_of
from tests.support.copies import write_causal_copy
from tests.support.engines import engine_on
from tests.support.processes import run_in_new_process
from vllm_dllm.checkpoints import checkpoint_path
from vllm_dllm.frontend.patches.server import patch_routes


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    load_general_plugins()
    return write_causal_copy(tmp_path_factory.mktemp("moved") / "causal")


def renamed(self, request, computed, new): ...


@pytest.mark.no_engine
@pytest.mark.parametrize(
    ("owner", "name", "replacement", "fault"),
    [
        (Scheduler, "_clip_prefill_chunk_end", None, "is gone"),
        (Scheduler, "_clip_prefill_chunk_end", renamed, "takes other parameters"),
        (EngineCore, "collective_rpc", None, "is gone"),
        (InputProcessor, "process_inputs", renamed, "takes other parameters"),
    ],
)
def test_a_moved_hook_stops_only_a_diffusion_model(
    causal, monkeypatch, owner, name, replacement, fault
):
    if replacement:
        monkeypatch.setattr(owner, name, replacement)
    else:
        monkeypatch.delattr(owner, name)
    with pytest.raises(ValueError, match=rf"{owner.__name__}\.{name} {fault}\."):
        config_of("tiny-sdar")
    assert config_of(causal).scheduler_config.scheduler_cls is None


@pytest.mark.no_engine
def test_a_private_hook_that_vllm_no_longer_calls_stops_the_start(monkeypatch, tmp_path):
    module = sys.modules[Scheduler.__module__]
    source = Path(module.__file__).read_text()
    (edited := tmp_path / "scheduler.py").write_text(source.replace("self._next_waiting_", "next_"))
    monkeypatch.setattr(module, "__file__", str(edited))
    with pytest.raises(ValueError, match=r"Scheduler\._next_waiting_queue is no longer called\."):
        config_of("tiny-sdar")


@pytest.mark.no_engine
def test_a_moved_hook_of_the_routes_stops_the_server(monkeypatch):
    monkeypatch.delattr(BaseServing, "_check_model")
    with pytest.raises(ValueError, match=r"BaseServing\._check_model is gone"):
        patch_routes.__wrapped__()


def test_a_moved_hook_of_the_worker_stops_the_engine(monkeypatch):
    monkeypatch.delattr(GPUModelRunner, "capture_model")
    refusal = pytest.raises(ValueError, match=r"GPUModelRunner\.capture_model is gone")
    with refusal, engine_on(checkpoint_path("tiny-sdar")):
        pass


@pytest.mark.no_engine
@pytest.mark.skipif(not current_platform.is_cpu(), reason="it pretends to have a GPU")
def test_a_start_on_a_gpu_has_our_graph_mode_or_the_users(causal):
    environment = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-m", "tests.support.graph_modes", str(causal)]
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    assert json.loads(printed.splitlines()[-1]) == {
        "unset": "FULL",
        "chosen": "PIECEWISE",
        "eager": "NONE",
        "no sizes": "NONE",
        "chosen at -O0": "FULL",
        "lowered": "vLLM has changed cudagraph_mode from PIECEWISE to NONE",
        "lowered for attention": "vLLM has changed cudagraph_mode from FULL to FULL_AND_PIECEWISE",
        "another model, lowered": "NONE",
    }


def test_the_plugin_loads_for_other_models_though_a_patch_has_lost_its_place(causal):
    run_in_new_process(f"""
import pytest
from vllm import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.engine.output_processor import RequestState

del RequestState.make_request_output
add_request, parser = LLMEngine.add_request, FlexibleArgumentParser()
EngineArgs({str(causal)!r}).create_engine_config()
assert LLMEngine.add_request is add_request
flags = ["--model", {str(checkpoint_path("tiny-sdar"))!r}, "--decoding", "asrd"]
args = EngineArgs.from_cli_args(EngineArgs.add_cli_args(parser).parse_args(flags))
with pytest.raises(ValueError, match="RequestState.make_request_output is gone"):
    args.create_engine_config()
""")
