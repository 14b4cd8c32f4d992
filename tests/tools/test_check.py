"""`vllm-dllm check`, and that each of its comparisons can fail."""

import json
import os
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import partial

import pytest
import torch
from vllm import EngineArgs

from tests.support import copies, gpu_twins
from tests.unit.test_head import WIDE
from vllm_dllm import plugin
from vllm_dllm.checkpoints import NAMES, checkpoint_path
from vllm_dllm.decoding.defaults import decoding_defaults
from vllm_dllm.kernels import attention_triton, embedding, head_numpy, switches
from vllm_dllm.kernels.cpu import layers as cpu_layers
from vllm_dllm.kernels.cpu.attention import PagedPass
from vllm_dllm.kernels.statistics import allowed_logits
from vllm_dllm.model_executor.attention.paged import Shape
from vllm_dllm.tools.checks.answers import Answer, compare_answers
from vllm_dllm.tools.checks.kernels import KERNELS, Subject, check_kernel
from vllm_dllm.tools.checks.verdicts import isolated
from vllm_dllm.tools.cli import check, other_code
from vllm_dllm.tools.cli.main import main
from vllm_dllm.tools.cli.other_code import FirstPass

OWN_CODE = """
import transformers

class Config(transformers.Qwen3Config):
    model_type = "sdar"

class Model(transformers.Qwen3ForCausalLM):
    config_class = Config

    def forward(self, input_ids, attention_mask=None, **kwargs):
        return super().forward(input_ids, attention_mask={mask}, **kwargs)
"""
SUBJECT = Subject(torch.device("cpu"), Shape(4, 2, 16, 16, torch.bfloat16), 3, 96, WIDE)
NEED_A_GPU = [name for name, kernel in KERNELS.items() if "CPU" not in kernel.devices]
NEED_A_GPU += ["graphs", check.COMPILED]
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the faults are planted on a CPU")


def run_check(capsys, *arguments):
    status, printed = main(["check", *map(str, arguments)]), capsys.readouterr().out
    rows = [line.split("|")[1:3] for line in printed.splitlines() if line[:2] == "| "]
    return status, {name.strip(): result.strip() for name, result in rows[1:]}, printed


def with_own_code(folder, mask):
    copies.write_small_copy(copies.SDAR, folder)
    config = json.loads((folder / "config.json").read_bytes())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(OWN_CODE.format(mask=mask))
    return folder


def having(result, results):
    return [name for name in results if results[name] == result]


@on_cpu
def test_a_sound_engine_passes_all_that_a_cpu_can_run(tmp_path, capsys):
    folder = with_own_code(tmp_path / "model", "attention_mask")
    status, results, printed = run_check(capsys, folder, "--dtype=float32", "--trust-remote-code")
    assert having("skipped", results) == NEED_A_GPU
    passed = {"head", "the CPU's layers", "overlap", "policy s2d2", "the checkpoint's own code"}
    assert passed < set(having("pass", results))
    assert status == 0 and "Turn that off" not in printed


@on_cpu
def test_each_fault_is_named_with_its_flag(small_copy, capsys, monkeypatch):
    def overlap_drops_a_token(model, args, outputs=check._outputs):
        result = outputs(model, args)
        if args["async_scheduling"]:
            result.answers[0].tokens.pop()
        return result

    monkeypatch.setenv(switches.VARIABLE, "split_keys")
    monkeypatch.setattr(check, "_outputs", overlap_drops_a_token)
    monkeypatch.setattr(head_numpy, "_draw", lambda weights, *_: weights.argmax(1))
    flags = "--dtype=float32", '--decoding-config={"policies": "fixed"}'
    status, results, printed = run_check(capsys, small_copy(copies.SDAR), *flags)
    assert having("FAIL", results) == ["head", "overlap"]
    assert "head failed. Turn that off with VLLM_DLLM_DISABLE=head,split_keys\n" in printed
    assert "overlap failed. Turn that off with --no-async-scheduling\n" in printed
    assert status == 1 and switches.disabled() == {"split_keys"}


def test_the_limits_that_a_server_sets_for_its_clients_stop_no_check(small_copy, capsys):
    keys = {"policies": "threshold", "threshold": 0.1, "max_steps": 2, "max_rows": 10}
    keys |= {"block_length": 12, "sub_block": 6}
    flags = "--dtype=float32", "--no-async-scheduling", f"--decoding-config={json.dumps(keys)}"
    status, results, printed = run_check(capsys, small_copy(copies.LLADA), *flags)
    assert status == 0, printed
    assert {"policy threshold", "transformers' backbone"} < set(having("pass", results))


@pytest.mark.no_engine
@pytest.mark.parametrize(("mask", "result"), [("attention_mask", "pass"), ("None", "FAIL")])
def test_the_checkpoints_own_code_must_have_our_attention_pattern(tmp_path, mask, result):
    folder = with_own_code(tmp_path / "model", mask)
    config = EngineArgs(model=str(folder), dtype="float32").create_engine_config()
    model, ends = decoding_defaults(config).model, [4] * 4 + [8] * 4
    first = FirstPass([5, 6, 7, 8, *[model.mask_id] * 4], 4, ends, [])
    (logits,) = other_code._backbone_logits(folder, torch.float32, [first])
    rows = allowed_logits(logits[4:].clone(), model).log_softmax(-1)
    first.logprobs.extend({int(row.argmax()): float(row.max())} for row in rows)
    verdicts = other_code.check_against_other_code(config.model_config, model, [first], True, None)
    backbone, own = verdicts.values()
    assert (backbone.result, own.result) == ("pass", result)
    assert own.detail.startswith("logprobs differ")


@pytest.mark.no_engine
@pytest.mark.parametrize(
    ("name", "owner", "function", "fault"),
    [
        ("attention kernel", attention_triton, "attend", lambda _, args, __: args[7][0].zero_()),
        ("split keys", attention_triton, "attend", lambda _, a, __: a[8] > 1 and a[7].zero_()),
        (
            "FlashAttention",
            gpu_twins.COMPILED,
            "flash_attn_varlen_func",
            lambda r, *_: r[1].mul_(2),
        ),
        (
            "fused cache write",
            gpu_twins.COMPILED,
            "reshape_and_cache_flash",
            lambda _, a, __: a[3].neg_(),
        ),
        ("head", head_numpy, "resample", lambda result, *_: result[:, 6].mul_(2)),
        ("ASRD's embeddings", embedding, "guide_and_probe", lambda r, *_: r.fill_(torch.nan)),
        ("the CPU's attention", PagedPass, "attend_product", lambda r, *_: r[-1].zero_()),
        ("the CPU's layers", cpu_layers, "rotate", lambda _, args, __: args[0][-1].neg_()),
    ],
)
def test_each_kernels_check_finds_a_fault(name, owner, function, fault):
    """On the dense twins, which stand in for a GPU's kernels."""

    def faulty(*args, **kwargs):
        fault(result := sound(*args, **kwargs), args, kwargs)
        return result

    with gpu_twins.dense_kernels(), pytest.MonkeyPatch.context() as patch:
        sound = getattr(owner, function)
        assert KERNELS[name].check(SUBJECT).result == "pass"
        patch.setattr(owner, function, faulty)
        assert KERNELS[name].check(SUBJECT).failed


def test_every_switch_has_a_check():
    checked = {kernel.switch for kernel in KERNELS.values()} | {"compile"}
    assert checked == {None, *switches.FAST_PATHS}


@pytest.mark.no_engine
@pytest.mark.parametrize(
    ("uncompiled", "token", "verdict"),
    [
        ({}, 1, "pass: 1 of 1"),
        ({}, 2, "FAIL: 0 of 1"),
        ({"the step": "does not compile"}, 1, "FAIL: the step does not compile"),
    ],
)
def test_compiled_policies_get_an_engine_of_their_own(monkeypatch, uncompiled, token, verdict):
    """A CPU skips this row, so the engines' outputs are given."""

    def outputs(model, args):
        compiles = switches.enabled("compile")
        started.append((not args["enforce_eager"], compiles))
        answer = Answer("fixed", [token if compiles else 1], [{1: 0.0}], "", "length", 1)
        return check.Outputs([], [answer], [], uncompiled if compiles else {})

    started, model = [], str(checkpoint_path("tiny-sdar"))
    monkeypatch.setattr(check, "_outputs", outputs)
    monkeypatch.setattr(check, "_skipped_paths", lambda *_: {})
    verdicts, _ = check._check_engines(model, {}, EngineArgs(model).create_engine_config(), SUBJECT)
    assert ": ".join(verdicts[check.COMPILED]).startswith(verdict)
    assert verdicts["graphs"].result == verdicts["overlap"].result == "pass"
    assert started == [(False, False), (True, False), (True, True), (True, "pass" in verdict)]


def test_a_check_that_kills_its_process_spares_the_command():
    with pytest.raises(BrokenProcessPool):
        isolated(torch.device("cuda"), partial(os._exit, 1))
    assert isolated(torch.device("cuda"), os.getpid) != os.getpid()
    verdict = check_kernel(KERNELS["head"], replace(SUBJECT, model=None))
    assert verdict.failed and verdict.detail.startswith("it did not run: ")


def test_only_rounding_may_part_two_answers():
    def answers(*seconds, shift=0.0):
        rows = [{1: -0.1 + shift}, {2: -0.7 + shift, 3: -0.7}]
        return [Answer("fixed", [1, second], rows, "", "length", 1) for second in seconds]

    def result(fast, dtype=torch.bfloat16):
        return compare_answers(fast, answers(2, 2, 2, 2), dtype).result

    assert result(answers(3, 3, 3, 3)) == result(answers(2, 2, 3, 9)) == "pass"
    assert result(answers(2, 2, 9, 9)) == result(answers(2, 2, 2, 2, shift=1)) == "FAIL"
    assert result(answers(2, 2, 2, 3), torch.float32) == "FAIL"
    assert result([*answers(2, 2, 2), *answers(2, shift=float("nan"))]) == "FAIL"


def test_vllm_knows_the_switch_and_a_wrong_name_stops_the_start(monkeypatch):
    from vllm import envs

    monkeypatch.setattr(envs, "environment_variables", dict(envs.environment_variables))
    monkeypatch.setenv(switches.VARIABLE, "heads")
    plugin.declare_variable()
    with pytest.raises(ValueError, match="VLLM_DLLM_DISABLE names 'heads'"):
        EngineArgs(model=str(checkpoint_path("tiny-sdar"))).create_engine_config()
    assert envs.environment_variables[switches.VARIABLE]() == "heads"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize(("name", "dtype"), list(zip(NAMES, ["bfloat16", "float32"], strict=True)))
def test_every_fast_path_passes_on_this_card(capsys, name, dtype):
    status, results, printed = run_check(capsys, name, "--dtype", dtype)
    assert status == 0 and set(check.ENGINE_PATHS) < set(having("pass", results)), printed


def test_it_checks_our_decoding_of_a_model_that_vllm_also_serves(gemma, monkeypatch, capsys):
    monkeypatch.setattr(check, "_check_engines", lambda *_: ({}, None))
    status, results, _ = run_check(capsys, gemma)
    assert status == 0 and results["head"] == "pass"
