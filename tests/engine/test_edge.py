"""What we subclass in vLLM, or write into. A failure here means that upstream has moved."""

import ast
import inspect
import re
from functools import cache
from pathlib import Path

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, SamplingParams

import vllm_dllm
from tests.support import ROOT
from tests.support.copies import LLADA, LLADA2
from tests.support.engines import Case, engine_on
from vllm_dllm.config.moved_hooks import moved_overrides, ours_and_vllms, takes_the_same
from vllm_dllm.config.vllm_hooks import ALL_OVERRIDES, ENGINE_OVERRIDES, WORKER_OVERRIDES

PAGE = ROOT / "docs/porting.md"

OVERRIDES = ALL_OVERRIDES if current_platform.is_cpu() else ENGINE_OVERRIDES | WORKER_OVERRIDES
# The attributes of an instance that vLLM's class sets, and that ours sets again.
REPLACED = {
    "scheduler.scheduler.WindowScheduler": {"structured_output_manager"},
    "model_executor.runner.DiffusionModelRunner": set(),
    "model_executor.state.DiffusionModelState": {"inputs_embeds"},
}
PYTHONS_OWN = re.compile(r"__\w+__|_abc_impl|_is_protocol")


@pytest.mark.parametrize("path", OVERRIDES)
def test_a_subclass_overrides_the_names_that_it_means_to(path):
    """It fails when vLLM drops one, changes its parameters, stops calling a private one, or adds
    one that we already use."""
    ours, bases = ours_and_vllms(path)
    own = {name for name in vars(ours) if not PYTHONS_OWN.fullmatch(name)}
    own.discard("_global_graph_pool")  # vLLM keeps it on the platform's class once an engine ran
    shared = {name for name in own if hasattr(bases[0], name)}
    assert shared == set(OVERRIDES[path].split())
    assert list(moved_overrides({path: OVERRIDES[path]})) == []


@cache
def attributes_set_by(owner):
    nodes = ast.walk(ast.parse(Path(inspect.getfile(owner)).read_text()))
    (body,) = (n for n in nodes if isinstance(n, ast.ClassDef) and n.name == owner.__name__)
    stores = (n for n in ast.walk(body) if isinstance(getattr(n, "ctx", None), ast.Store))
    return {
        n.attr for n in stores if isinstance(n, ast.Attribute) and ast.unparse(n.value) == "self"
    }


@pytest.mark.parametrize("path", REPLACED)
def test_a_subclass_replaces_only_the_attributes_that_it_means_to(path):
    ours, bases = ours_and_vllms(path)
    assert attributes_set_by(ours) & set().union(*map(attributes_set_by, bases)) == REPLACED[path]


def test_every_private_override_and_stand_in_is_on_the_porting_page():
    names = re.findall(r"\b_\w+", " ".join(ALL_OVERRIDES.values()))
    names += set().union(*REPLACED.values())
    if current_platform.is_cpu():
        from vllm_dllm.cpu.bookkeeping import STAND_INS

        names += [function.__name__ for function in STAND_INS.values()]
    page = PAGE.read_text()
    assert [name for name in names if not re.search(rf"[`.]{name}`", page)] == []


def test_the_porting_page_names_tests_that_exist():
    sources = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", PAGE.read_text()))
    assert named and named - set(re.findall(r"def (test_\w+)\(", sources)) == set()


@pytest.fixture(scope="class")
def engine(small_copy, request):
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "max_model_len": 64}
    limits |= {"block_size": 16, "async_scheduling": request.cls.OVERLAPS}
    with engine_on(small_copy(request.cls.MODEL), {"block_length": 8}, **limits) as engine:
        yield engine


def add(engine, name, case):
    engine.llm.llm_engine.add_request(name, {"prompt_token_ids": case.prompt}, case.params())


def steps(engine):
    """Yields the outputs of each step, until the engine is idle."""
    while engine.llm.llm_engine.has_unfinished_requests():
        yield engine.llm.llm_engine.step()


class TestTheScheduler:
    MODEL, OVERLAPS = LLADA, True
    KEYS = {"decoding": "fixed", "order": "left_to_right", "cache": "none"}

    def case(self, prompt_length, max_tokens, **keys):
        return Case([5] * prompt_length, max_tokens, self.KEYS | keys, {"ignore_eos": True})

    def test_nobody_is_admitted_past_a_window_that_the_budget_holds_back(self, engine):
        lengths = {"first": 2, "wide": 56, "narrow": 2}
        for name, length in lengths.items():
            add(engine, name, self.case(length, 8))
        started = {}
        for _ in steps(engine):
            started |= {r.request_id.partition("-")[0]: None for r in engine.scheduler.running}
        assert list(started) == list(lengths)

    def test_rows_in_flight_do_not_count_as_computed(self, engine):
        add(engine, "a", self.case(20, 8))  # with no cache, it never keeps a row
        running = engine.scheduler.running
        seen = {
            (request.num_in_flight_tokens > 0, request.num_computed_tokens)
            for _ in steps(engine)
            for request in running
        }
        assert (True, 0) in seen and seen <= {(True, 0), (False, 0)}

    @pytest.mark.parametrize("moment", range(4))
    def test_a_preemption_keeps_the_tokens_of_the_pass_in_flight(self, engine, moment):
        case = self.case(4, 16, tokens_per_step=4)
        (expected,) = engine.run([case])
        add(engine, "a", case)
        answers = []
        for number, outputs in zip(range(20), steps(engine), strict=False):
            answers += [output.outputs[0] for output in outputs]
            if number == moment:
                assert engine.scheduler.running[0].num_in_flight_tokens
                engine.scheduler.reset_prefix_cache(reset_running_requests=True)
        assert answers[-1].token_ids == expected.token_ids
        assert vllm_dllm.report_of(answers[-1]) == vllm_dllm.report_of(expected)

    def test_a_window_that_grows_never_waits_for_its_pages(self, engine):
        engine.assert_idle()
        add(engine, "a", self.case(8, 48, tokens_per_step=8, canvas=8))
        outputs = list(steps(engine))
        passes = vllm_dllm.report_of(outputs[-1][0].outputs[0]).forward_passes
        assert (passes, len(outputs)) == (6, 7)  # a step returns the output of the pass before


@pytest.mark.skipif(not current_platform.is_cpu(), reason="the CPU platform is not in use")
class TestTheWorker:
    MODEL, OVERLAPS = LLADA2, False
    CASE = Case([5, 6, 7], 6, {"decoding": "fixed"}, {"ignore_eos": True})

    def test_vllms_profile_and_warm_up_run_and_leave_no_trace(self, engine, monkeypatch):
        """A GPU's worker runs both at every start, and a CPU's runs neither."""
        from vllm.v1.worker.gpu.warmup import warmup_kernels

        params = SamplingParams.for_sampler_warmup()
        params.prompt_logprobs = None  # vLLM computes these with Triton
        monkeypatch.setattr(SamplingParams, "for_sampler_warmup", lambda: params)
        runner, worker, before = engine.runner, engine.worker, engine.tokens([self.CASE])
        passes = []
        with runner.model.register_forward_hook(lambda *_: passes.append(1)):
            runner.profile_run()
            profiled = len(passes)
            with runner.warming_up():
                warmup_kernels(runner, worker.execute_model, worker.sample_tokens)
        assert 0 < profiled < len(passes)
        assert engine.tokens([self.CASE]) == before
        engine.assert_idle()

    def test_vllms_own_passes_read_the_buffers_that_a_step_writes(self, engine):
        """vLLM captures the backbone's graphs on its own passes, and we replay them on ours."""
        addresses = []

        def note(_model, _args, inputs):
            buffers = inputs["inputs_embeds"], inputs["positions"], get_forward_context().is_padding
            addresses.append([buffer.data_ptr() for buffer in buffers])
            assert inputs["input_ids"] is None

        with engine.runner.model.register_forward_pre_hook(note, with_kwargs=True):
            engine.runner._dummy_run(1, num_active_loras=0)
            engine.run([self.CASE])
        theirs, *ours = addresses
        assert ours and all(each == theirs for each in ours)

    def test_the_graph_manager_has_what_only_a_gpu_asks_of_it(self, engine):
        manager = engine.runner.cudagraph_manager
        assert not manager.needs_capture() and {"pool", "capture_stream"} <= vars(manager).keys()
        assert takes_the_same(lambda desc: None, manager.run_fullgraph)
        assert takes_the_same(lambda model, inputs: None, manager.run_pw_graph)

    def test_a_graph_mode_that_changes_in_the_worker_stops_its_start(self, engine, monkeypatch):
        compilation = engine.runner.compilation_config
        monkeypatch.setattr(compilation, "cudagraph_mode", CUDAGraphMode.PIECEWISE)
        with pytest.raises(ValueError, match="changed cudagraph_mode from NONE to PIECEWISE"):
            engine.worker.compile_or_warm_up_model()

    def test_a_frame_arrives_before_any_token_is_final(self, engine):
        keys = {"decoding": "threshold", "threshold": 1, "edit_threshold": 0.99}  # holds a block
        sampling = {"ignore_eos": True, "output_kind": RequestOutputKind.CUMULATIVE}
        add(engine, "a", Case([5] * 8, 8, keys, sampling))
        seen = [
            (len(vllm_dllm.report_of(answer).frames), len(answer.token_ids))
            for outputs in steps(engine)
            for answer in (output.outputs[0] for output in outputs)
        ]
        assert seen[:2] == [(1, 0), (2, 0)] and seen[-1] == (len(seen), 8)

    def test_a_frame_with_no_token_takes_none_of_a_neighbours_logprobs(self, engine):
        holds = {"decoding": "threshold", "threshold": 1, "edit_threshold": 0.99}
        emits = {"decoding": "fixed", "order": "left_to_right"}
        sampling = {"ignore_eos": True, "logprobs": 0, "output_kind": RequestOutputKind.CUMULATIVE}
        for name, keys in {"holds": holds, "emits": emits}.items():
            add(engine, name, Case([5] * 8, 8, keys, sampling))
        for outputs in steps(engine):
            for answer in (output.outputs[0] for output in outputs):
                assert [[*each] for each in answer.logprobs] == [[t] for t in answer.token_ids]

    def test_vllm_runs_the_cpu_platforms_layers(self, engine):
        """Its own would give the same tokens, only more slowly."""
        layers = list(engine.runner.model.modules())
        layers += [layer.quant_method for layer in layers if hasattr(layer, "quant_method")]
        chosen = {getattr(layer, "_forward_method", None) for layer in layers} - {None}
        assert {method.__qualname__ for method in chosen} >= {
            f"Cpu{name}.forward_native"
            for name in ("RMSNorm", "SiluAndMul", "RotaryEmbedding", "Experts")
        }

    def test_a_cpu_with_amx_needs_no_compiled_product(self, engine, monkeypatch):
        monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
        layer, rows = torch.nn.Linear(32, 16, dtype=torch.bfloat16), torch.ones(2, 32).bfloat16()
        dispatch_cpu_unquantized_gemm(layer, remove_weight=True)
        assert torch.equal(layer.cpu_linear(rows, layer.weight, layer.bias), layer(rows))

    def test_the_cpu_platform_refuses_experts_that_are_not_swiglu(self, engine, monkeypatch):
        experts = next(m for m in engine.runner.model.modules() if hasattr(m, "w13_weight"))
        monkeypatch.setattr(experts, "activation", MoEActivation.GELU)
        with pytest.raises(ValueError, match="only SwiGLU and GeGLU experts"):
            experts.quant_method.process_weights_after_loading(experts)
