"""`vllm-dllm check`: hold each fast path against its plain twin, and the engine against others."""

import argparse
import os
import platform
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from vllm import EngineArgs
from vllm.config import CUDAGraphMode, VllmConfig, set_current_vllm_config

from vllm_dllm.config.hardware import describe_hardware, torch_device
from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.decoding.defaults import decoding_defaults, defaults_of
from vllm_dllm.decoding.keys import OPERATOR_OPTIONS
from vllm_dllm.frontend.settings import usable_policies
from vllm_dllm.kernels import switches
from vllm_dllm.model_executor.attention.flash import usable_version
from vllm_dllm.model_executor.attention.paged import Shape
from vllm_dllm.model_executor.startup import compiles_policies
from vllm_dllm.tools.checks.answers import Answer, answer_all, compare_answers
from vllm_dllm.tools.checks.kernels import KERNELS, Subject, check_kernel
from vllm_dllm.tools.checks.verdicts import Verdict, isolated
from vllm_dllm.tools.cli.answers import Generation
from vllm_dllm.tools.cli.other_code import FirstPass, check_against_other_code, first_pass
from vllm_dllm.tools.engine import (
    engine_arguments,
    parse_engine_flags,
    running_engine,
    with_our_decoding,
)
from vllm_dllm.tools.tables import print_table

PROMPTS = (
    "What is 12 times 13?",
    "Sort these numbers: 9 4 27 1 16 8.",
    "Write a Python function that reverses a string, and explain in two sentences how it works.",
)
GUESSES = 7
PLAIN = {"enforce_eager": True, "async_scheduling": False}
COMPILED = "compiled policies"
# What each of the engine's fast paths changes in those arguments.
ENGINE_PATHS: dict[str, dict[str, Any]] = {
    "graphs": {"enforce_eager": False},
    COMPILED: {},  # it has a switch instead
    "overlap": {"async_scheduling": True},
}


class Outputs(NamedTuple):
    first_passes: list[FirstPass]
    answers: list[Answer]
    with_lookahead: list[Answer] | Verdict  # or how it failed
    uncompiled: dict[str, str]  # for each program that fell back to its plain twin, why


def _outputs(model: str, engine_args: Mapping[str, Any]) -> Outputs:
    with running_engine(model, **deepcopy(engine_args)) as llm:  # vLLM edits its arguments
        prompts = [Generation().encode(llm, prompt) for prompt in PROMPTS]
        policies = usable_policies(defaults_of(llm))
        answers = answer_all(llm, prompts, policies, lookahead=0)
        first_passes = [first_pass(llm, prompt) for prompt in PROMPTS]
        uncompiled, *_ = llm.collective_rpc("uncompiled_programs")
        early: list[Answer] | Verdict = Verdict.skipped("this model's steps cannot be guessed")
        try:
            if not defaults_of(llm).model.pattern.self_conditions:
                early = answer_all(llm, prompts, policies, GUESSES)
        except Exception as error:  # it must not be blamed on the engine's other paths
            early = Verdict.crashed(error)
        return Outputs(first_passes, answers, early, uncompiled)


def _check_lookahead(outputs: Outputs, dtype: torch.dtype) -> Verdict:
    if isinstance(early := outputs.with_lookahead, Verdict):
        return early
    verdict = compare_answers(early, outputs.answers, dtype)
    fewer, plain = (
        sum(answer.forward_passes for answer in each) for each in (early, outputs.answers)
    )
    return verdict._replace(detail=f"{verdict.detail}; {fewer} passes in place of {plain}")


def _subject(config: VllmConfig) -> Subject:
    model, parallel, device = config.model_config, config.parallel_config, torch_device()
    if (defaults := decoding_defaults(config)) is None:
        raise ValueError(f"{model.model} is not a diffusion model that we know.")
    heads = model.get_num_attention_heads(parallel), model.get_num_kv_heads(parallel)
    shape = Shape(*heads, model.get_head_size(), config.cache_config.block_size, model.dtype)
    flash_version = None
    if device.type != "cpu":
        with set_current_vllm_config(config):
            flash_version = usable_version(shape.dtype, shape.head_size, shape.page_size)
    return Subject(device, shape, flash_version, model.get_hidden_size(), defaults.model)


def _without_limits(engine_args: Mapping[str, Any], config: VllmConfig) -> dict[str, Any]:
    """The limits are for the server's clients. Our own requests need `fixed`, and their rows."""
    defaults = decoding_defaults(config)
    assert defaults is not None
    keys = {key: OPERATOR_OPTIONS[key].default for key in ("max_steps", "max_rows")}
    if offered := defaults.operator["policies"]:
        keys["policies"] = list(dict.fromkeys([*offered, "fixed"]))
        keys["decoding"] = defaults.resolve({})["decoding"]  # the server's options are for this one
    return with_our_decoding(engine_args, keys)


def _skipped_paths(
    engine_args: Mapping[str, Any], config: VllmConfig, device: torch.device
) -> dict[str, Verdict]:
    skipped = {}
    if device.type == "cpu":
        skipped["graphs"] = Verdict.skipped("they need a GPU")
    elif config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE:
        skipped["graphs"] = Verdict.skipped("your flags turn them off")
    elif not compiles_policies(config, device):
        skipped[COMPILED] = Verdict.skipped(f"your flags or {switches.VARIABLE} turn them off")
    if engine_args.get("async_scheduling") is False:
        skipped["overlap"] = Verdict.skipped("your flags turn it off")
    return skipped


def _check_engines(
    model: str, engine_args: Mapping[str, Any], config: VllmConfig, subject: Subject
) -> tuple[dict[str, Verdict], Outputs | None]:
    """Each engine adds one fast path to the last sound one. Also returns that one's outputs."""
    verdicts = _skipped_paths(engine_args, config, subject.device)

    def outputs_with(paths: Sequence[str]) -> Outputs:
        args = _without_limits(engine_args, config) | PLAIN
        for name in paths:
            args |= ENGINE_PATHS[name]
        plain = {switches.VARIABLE: switches.setting_without("compile")}
        with patch.dict(os.environ, {} if COMPILED in paths else plain):
            return isolated(subject.device, partial(_outputs, model, args))

    sound: list[str] = []
    try:
        outputs = outputs_with(sound)
    except (ValueError, OSError):  # the user's to mend, so it ends the command
        raise
    except Exception as error:  # a compiler or a driver can raise any kind
        return {"plain engine": Verdict.crashed(error)}, None
    for name in ENGINE_PATHS:
        if name == COMPILED and "graphs" not in sound:
            verdicts.setdefault(name, Verdict.skipped("they run only in graphs"))
        if name in verdicts:
            continue
        try:
            faster = outputs_with([*sound, name])
        except Exception as error:  # a compiler or a driver can raise any kind
            verdicts[name] = Verdict.crashed(error)
            continue
        verdicts[name] = compare_answers(faster.answers, outputs.answers, subject.shape.dtype)
        if faster.uncompiled:
            program, reason = next(iter(faster.uncompiled.items()))
            verdicts[name] = Verdict.of(False, f"{program} {reason}")
        if not verdicts[name].failed:
            outputs, sound = faster, [*sound, name]
    return {name: verdicts[name] for name in ENGINE_PATHS}, outputs


def _check_policy(answers: Sequence[Answer], model: ModelTraits) -> Verdict:
    tokens = [token for answer in answers for token in answer.tokens]
    passes = sum(answer.forward_passes for answer in answers)
    sound = model.mask_id not in tokens and max(tokens) < model.tokenizer_size
    sound &= all(answer.finish_reason in ("stop", "length") for answer in answers)
    detail = f"{len(tokens) / passes:.2f} tokens per pass: {answers[0].text[:40]!r}"
    return Verdict.of(sound, detail)


def run(args: argparse.Namespace) -> int:
    engine_args = with_our_decoding(parse_engine_flags(args.engine_flags))
    config = EngineArgs(
        **engine_arguments(args.model, deepcopy(engine_args))
    ).create_engine_config()
    subject = _subject(config)

    verdicts = {name: check_kernel(kernel, subject) for name, kernel in KERNELS.items()}
    faulty = {name: k.switch for name, k in KERNELS.items() if k.switch and verdicts[name].failed}
    still_off = switches.setting_without(*faulty.values())
    remedies = dict.fromkeys(faulty, f"{switches.VARIABLE}={still_off}")
    # A faulty kernel must not be blamed on the engine's paths too.
    with patch.dict(os.environ, {switches.VARIABLE: still_off} if faulty else {}):
        of_engines, outputs = _check_engines(args.model, engine_args, config, subject)
    verdicts |= of_engines

    if outputs:
        remedies["graphs"], remedies["overlap"] = "--enforce-eager", "--no-async-scheduling"
        off = switches.setting_without(*faulty.values(), "compile")
        remedies[COMPILED] = f"{switches.VARIABLE}={off}"
        verdicts["lookahead"] = _check_lookahead(outputs, subject.shape.dtype)
        remedies["lookahead"] = """--decoding-config '{"lookahead": 0}'"""
        for policy in dict.fromkeys(answer.policy for answer in outputs.answers):
            own = [answer for answer in outputs.answers if answer.policy == policy]
            verdicts[f"policy {policy}"] = _check_policy(own, subject.model)
        trusted = bool(engine_args.get("trust_remote_code"))
        verdicts |= check_against_other_code(
            config.model_config, subject.model, outputs.first_passes, trusted, args.own_transformers
        )

    packages = ("vllm-dllm", "vllm", "torch", "triton", "transformers")
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    print(f"{args.model}, {subject.shape.dtype}, on {describe_hardware()}")
    print(f"{versions}, Python {platform.python_version()}\n")
    print_table([{"check": name, **verdict._asdict()} for name, verdict in verdicts.items()])
    for name, remedy in remedies.items():
        if verdicts[name].failed:
            print(f"The check of {name} failed. Turn that off with {remedy}")
    return int(any(verdict.failed for verdict in verdicts.values()))
