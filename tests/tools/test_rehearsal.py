"""What a GPU would be asked to do, at the published models' sizes, and `bench kernels`."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pytest

from tests.support.compile_generated import compile_generated
from tests.support.compile_kernels import ARCHITECTURES
from tests.support.processes import call_in_bare_process
from tests.support.rehearsals import errors_of_planted_faults, rehearse_every_kind
from vllm_dllm.model_executor.step.head import BITMASKED
from vllm_dllm.policies.registry import BUILT_IN
from vllm_dllm.tools.bench.gpu.published import REHEARSED, SHAPES
from vllm_dllm.tools.bench.kernels import SHAPE, generate_programs
from vllm_dllm.tools.cli import bench_kernels
from vllm_dllm.tools.cli.main import main
from vllm_dllm.tools.rehearsal.cards import CARDS, SMALL

pytestmark = pytest.mark.no_engine  # one on fake tensors takes little memory
GEMMA = "DiffusionGemma-26B"
every_model = pytest.mark.parametrize("model", REHEARSED)


@cache
def rehearsed(model):
    return call_in_bare_process(rehearse_every_kind, model)


@cache
def generated():
    return call_in_bare_process(generate_programs, SHAPES[SHAPE])


@every_model
def test_each_kind_of_pass_keeps_the_rules_and_reaches_its_kernels(model):
    seen = rehearsed(model).seen
    for kind, own in seen.items():
        assert own.kernels["reshape_and_cache_flash"] > 0 < own.totals["forward_passes"], kind
        assert (own.totals["uncaptured_passes"] > 0) == (kind in ("uncaptured", "full batch")), kind
        reads_logprobs = kind in ("logprobs", "scoring", "long scoring", "full batch")
        assert (own.waits > 0) == reads_logprobs, kind
    assert seen["sampled"].kernels["narrow_kernel"] > 0
    # A self-conditioned model has only the head's sampling programs.
    assert (seen["plain"].kernels["narrow_kernel"] > 0) == (model == GEMMA)
    assert seen["embeddings"].kernels["guide_and_probe_kernel"] > 0
    assert model == GEMMA or seen["guesses"].totals["guesses"] > 0
    if model != GEMMA:  # its stand-in head draws only tokens that the grammar allows
        assert any(needs & BITMASKED for needs, _ in seen["grammar"].head_launches)
    assert (seen["plain"].kernels["flash_attn_varlen_func"] > 0) == (CARDS[model] != SMALL)
    if model != "LLaDA-8B":
        assert seen["verification"].kernels["resample_kernel"] > 0


@every_model
def test_a_gpu_times_every_size_of_pass(model):
    assert rehearsed(model).timed_rows == rehearsed(model).pass_rows


def test_sdar_8b_has_room_for_its_whole_context_on_a_card_of_24_gib():
    own = rehearsed("SDAR-8B")
    mib, per_token = own.footprint.mib, 36 * 8 * 128 * 2 * 2
    assert own.context == 32768 and mib.kv_cache << 20 > own.context * per_token
    # vLLM's margin is 1 GiB. The rest is less than the head takes in the graphs' pool.
    assert mib.tables < 400 and mib.scratch - 1024 < 640 < mib.graphs


def test_an_h200_holds_64_requests_of_4096_tokens_of_diffusion_gemma():
    own = rehearsed(GEMMA)
    assert own.cached_tokens >= 64 * 4096
    # One float32 copy of the logits of 64 blocks would take 16 GiB.
    assert own.footprint.mib.graphs + own.footprint.mib.scratch < 8 << 10


def test_the_rehearsal_fails_on_each_kind_of_fault():
    assert call_in_bare_process(errors_of_planted_faults) == {
        "mixes devices": "MixedDevices",
        "reads the device": "NotCapturable",
        "builds a table": "MovedBuffer",
        "moves a table": "MovedBuffer",
    }


def test_the_command_writes_counts_that_meet_their_goals(tmp_path, monkeypatch, capsys):
    def shared_with_other_tests(function, subject, *_):
        return generated() if function is generate_programs else rehearsed(subject).footprint

    monkeypatch.setattr(bench_kernels, "in_own_process", shared_with_other_tests)
    assert main(["bench", "kernels", f"--json={tmp_path}/bench.json"]) == 0
    written = json.loads((tmp_path / "bench.json").read_bytes())
    counts = {(row["decoding"], row["lookahead"]): row["kernels"] for row in written["kernels"]}
    assert set(counts) == {(name, guesses) for name in BUILT_IN for guesses in (0, 7)}
    for name in BUILT_IN:
        alone, with_guesses = (60, 800) if name == "dico" else (25, 350)
        assert (
            0 < counts[name, 0] <= alone and 15 * counts[name, 0] < counts[name, 7] <= with_guesses
        )
    assert [each["model"] for each in written["footprints"]] == list(REHEARSED)
    for each in written["footprints"]:
        assert 0 < each["head_kernels"] <= (80 if each["model"] == GEMMA else 12)
    assert "head's kernels" in capsys.readouterr().out


def test_no_generated_program_copies_a_whole_table():
    """Its scratch memory grows with the count of windows, whose symbol starts with an s."""
    for programs in generated().values():
        for code in programs.values():
            shapes = re.findall(r"empty_strided_cuda\(\((.*?)\)", code.call)
            assert shapes and all("s" in shape for shape in shapes)


def test_the_generated_kernels_compile_for_each_architecture():
    sources = {
        re.sub(r"triton_\w+_fused\w+|inductor_meta=.*", "", source): source  # some differ in name
        for programs in generated().values()
        for code in programs.values()
        for source in code.kernels
    }
    compile_for = partial(call_in_bare_process, compile_generated, list(sources.values()))
    with ThreadPoolExecutor() as pool:
        for counts in pool.map(compile_for, ARCHITECTURES):
            # With one configuration for each, no kernel is timed at its first launch.
            assert len(counts) > 100 and set(counts) == {1}
