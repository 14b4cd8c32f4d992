"""DiffusionGemma, on a small random copy whose window is shorter than its prompts."""

import json
import re
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from vllm import EngineArgs

import vllm_dllm
from tests.support.engines import Case, assert_same_steps, engine_on
from tests.support.full_size import loaded_without_data
from tests.support.grammars import COMPACT, PlainGrammar, constrained
from tests.support.likelihoods import Definitions, assert_prompt_logprobs, close_to, text
from tests.support.recorded import recorded_engine_on
from tests.support.small_gemma import CANVAS, PUBLISHED, authors_steps
from vllm_dllm.decoding.defaults import model_defaults
from vllm_dllm.policies.registry import BUILT_IN
from vllm_dllm.tools.cli.other_code import check_against_other_code, first_pass

ENDLESS, S2D2 = {"ignore_eos": True}, {"decoding": "s2d2"}
SHORT = {"max_denoising_steps": 6}


def brief(cases):
    """Random weights are seldom sure, so `renoise` would take all its steps."""
    for case in cases:
        if case.keys["decoding"] == "renoise":
            case.keys["max_denoising_steps"] = min(7, case.keys.get("max_denoising_steps", 7))
    return cases


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, gemma):
        """The budget cuts a prefill into chunks, and the cache holds only a few requests."""
        limits = {"max_model_len": 128, "max_num_batched_tokens": 56, "async_scheduling": True}
        limits |= {"num_gpu_blocks_override": 17, "block_size": 16, "disable_log_stats": False}
        with engine_on(gemma, structured_outputs_config=COMPACT, **limits) as engine:
            engine.definitions = Definitions(engine.config)
            yield engine
            engine.assert_idle()

    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"entropy_bound": 2.0, "max_denoising_steps": 9, "t_max": 1.5},
            {"confidence_threshold": 1.0, "stability_threshold": 2, "entropy_bound": 30.0},
        ],
    )
    def test_renoise_takes_the_steps_of_transformers_sampler(self, engine, gemma, options):
        prompt, head, canvases, logits = text(21), engine.runner.denoiser.head, [], []
        tokens, steps = authors_steps(gemma, prompt, 2 * CANVAS, seed=5, **options)
        plan, compute_logits = head.plan, head.compute_logits

        def noting_inputs(step, tables):
            canvases.append(step.input_ids[-CANVAS:].tolist())
            return plan(step, tables)

        def noting_logits(hidden):
            logits.append((computed := compute_logits(hidden)).clone())
            return computed

        # The second block is cut short, which must not change how it is denoised.
        case = Case(prompt, 2 * CANVAS - 3, options, ENDLESS | {"temperature": 1.0, "seed": 5})
        with mock.patch.multiple(head, plan=noting_inputs, compute_logits=noting_logits):
            assert engine.tokens([case]) == [tokens[:-3]]
        assert canvases == [step.canvas for step in steps]
        for ours, step in zip(logits, steps, strict=True):
            torch.testing.assert_close(ours, step.logits, atol=0.002, rtol=0)
        if "confidence_threshold" in options:
            assert len(steps) < 2 * 48

    def test_every_policy_matches_the_reference_alone_in_a_crowd_and_preempted(self, engine):
        cases = brief(engine.random_cases(24, seed=1, longest_prompt=60))
        shadows = {"decoding": "asrd", "verify_from": "mask", "streak_from": "commit"}
        penalised = {"temperature": 1.0, "presence_penalty": 1.0, "logit_bias": {40: 3.0}}
        cases += [Case(text(13), 20, shadows), Case(text(9), 12, SHORT, penalised)]
        cases += [Case(text(21), 70, SHORT, ENDLESS | {"temperature": 1.0})] * 4
        cases += engine.with_blanks(cases[:6], seed=4)
        before = engine.preemptions()
        expected = engine.assert_matches_reference(cases)
        assert engine.preemptions() > before + 2
        for case, decoded in zip(cases[:6], expected, strict=False):
            assert_same_steps(engine.run([case])[0], decoded, case)

    def test_exact_s2d2_gives_the_causal_modes_greedy_tokens(self, engine, gemma):
        model = transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(gemma)
        for allowed in ([*range(256)], [40, 50]):
            prompt, sampling = text(19), ENDLESS | {"allowed_token_ids": allowed}
            (answer,) = engine.run([Case(prompt, 40, S2D2, sampling)])
            with torch.inference_mode():  # if each token is the best, left-to-right decoding agrees
                ids = torch.tensor([prompt + list(answer.token_ids)])
                logits = model.lm_head(model.model.encoder(ids).last_hidden_state)[0, 18:-1]
            assert list(answer.token_ids) == [allowed[i] for i in logits[:, allowed].argmax(1)]
        report = answer.spec_decode_metrics
        assert report.forward_passes + report.accepted_drafts == 40
        assert 0 < report.accepted_drafts < report.drafts

    def test_a_grammar_is_kept(self, engine):
        wanted = {"regex": "[a-c]{9}x[0-9]{8}"}
        keys = [SHORT, S2D2, {"decoding": "threshold"}, S2D2 | {"router": "min_span"}]
        cases = [Case(text(6), 24, own, constrained(wanted)) for own in keys]
        expected = [engine.reference(case, PlainGrammar(engine, wanted)).tokens for case in cases]
        assert engine.tokens(cases) == expected

    def test_an_answers_pages_are_a_prefix_for_any_policy(self, engine):
        first = Case([7, *text(36)], 30, SHORT, ENDLESS)
        (answer,) = engine.tokens([first])
        second = Case(first.prompt + answer, 9, {"decoding": "dico"})
        (request,) = engine.requests([second])
        assert request.num_cached_tokens == 48
        assert list(request.outputs[0].token_ids) == engine.reference(second).tokens

    def test_scores_and_logprobs_are_those_of_transformers(self, engine):
        prompts, continuations = [text(5), text(61)], [text(3), text(2)]
        exact = map(engine.definitions.left_to_right, prompts, continuations)
        assert vllm_dllm.score(engine.llm, prompts, continuations) == close_to(list(exact))
        assert_prompt_logprobs(engine, [Case(text(9), 6, SHORT), Case(text(7), 6, S2D2)] * 2)
        passes = [first_pass(engine.llm, "A text that is longer than the window")]
        config, model = engine.config.model_config, engine.defaults.model
        verdicts = check_against_other_code(config, model, passes, False, None)
        assert verdicts["transformers' backbone"].result == "pass"

    @pytest.mark.parametrize("keys", [{"lookahead": 2}, {"decoding": "fixed", "sub_block": 4}])
    def test_what_its_conditioning_rules_out_is_refused(self, engine, keys):
        with pytest.raises(ValueError, match=f"{[*keys][-1]} must"):
            engine.run([Case([1], 4, keys)])

    def test_an_image_is_refused_with_a_pointer_to_vllms_path(self, engine):
        image = Image.new("RGB", (8, 8))
        with pytest.raises(ValueError, match="vLLM's own path"):
            engine.llm.chat([{"role": "user", "content": [{"image_pil": image}]}])
        with pytest.raises(ValueError, match="vLLM's own path"):
            engine.llm.generate({"prompt": "See", "multi_modal_data": {"image": image}})


def every_expert(self, layer, x, topk_weights, topk_ids, **_):
    """As on a GPU, no shape depends on the routing, so a graph can hold it."""
    gate, up = (x @ layer.w13_weight.mT).chunk(2, dim=-1)
    results = (F.gelu(gate, approximate="tanh") * up) @ layer.w2_weight.mT
    chosen = topk_ids == torch.arange(len(results))[:, None, None]
    return (results * (chosen * topk_weights).sum(-1, keepdim=True)).sum(0)


def test_a_gpus_attention_and_graphs_give_the_same_steps(gemma, monkeypatch):
    monkeypatch.setattr("vllm_dllm.cpu.experts.CpuExperts.forward_native", every_expert)
    limits = {"block_size": 16, "max_num_seqs": 4, "max_model_len": 128, "flash_version": 4}
    with recorded_engine_on(gemma, {"block_length": 24}, 128, **limits) as engine:
        cases = brief(engine.random_cases(6, seed=2, longest_prompt=70))
        engine.assert_matches_reference([replace(case, max_tokens=30) for case in cases])
        totals = engine.scheduler.decoding_stats.totals
        for own in totals.values():
            own.clear()
        usual = [Case(text(9), 24, {"decoding": name}) for name in BUILT_IN]
        engine.assert_matches_reference(usual)
        wanted = {"regex": "[a-c]{4}x"}
        repaired = Case(text(6), 8, SHORT, constrained(wanted))
        expected = engine.reference(repaired, PlainGrammar(engine, wanted))
        assert engine.tokens([repaired]) == [expected.tokens]
        assert [totals[name]["uncaptured_passes"] for name in BUILT_IN] == [0] * len(BUILT_IN)


@pytest.mark.no_engine
def test_the_full_size_model_takes_every_weight_that_transformers_saves(gemma, tmp_path):
    folder = shutil.copytree(gemma, tmp_path / "full")
    (folder / "config.json").write_text(json.dumps(PUBLISHED))
    with torch.device("meta"):
        published = transformers.DiffusionGemmaConfig.from_pretrained(folder)
        theirs = transformers.DiffusionGemmaForBlockDiffusion(published)
    tied = theirs.all_tied_weights_keys
    saved = {name: weight for name, weight in theirs.state_dict().items() if name not in tied}
    saved |= {name: torch.ones(1, device="cpu") for name in saved if name.endswith("layer_scalar")}

    def kinds(names):
        return {re.sub(r"\d+", "N", name) for name in names}

    assert kinds(saved) == kinds(load_file(gemma / "model.safetensors"))
    args = EngineArgs(model=str(folder), max_model_len=256, additional_config={"decoding": {}})
    ours = loaded_without_data(args.create_engine_config(), saved, tmp_path)
    # vLLM repeats a global layer's projection of keys for its values.
    repeated = 5 * theirs.model.decoder.layers[5].self_attn.k_proj.weight.numel()
    sizes = [sum(map(torch.numel, own.parameters())) for own in (ours, theirs.model.decoder)]
    assert sizes[0] == sizes[1] + repeated


def test_it_stays_vllms_unless_asked_and_reads_its_samplers_options(gemma, tmp_path):
    config = EngineArgs(model=str(gemma), language_model_only=True).create_model_config()
    assert model_defaults(config) is None and config.is_diffusion
    folder = shutil.copytree(gemma, tmp_path / "own")
    stated = {"t_max": 0.9, "sampler_config": {"entropy_bound": 0.3}}
    (folder / "generation_config.json").write_text(json.dumps(stated))
    asked = EngineArgs(model=str(folder), additional_config={"decoding": {}}).create_engine_config()
    values = model_defaults(asked.model_config).resolve({})
    wanted = {"decoding": "renoise", "t_max": 0.9, "entropy_bound": 0.3, "block_length": CANVAS}
    assert wanted.items() <= values.items() and asked.scheduler_config.max_num_seqs == 128
    assert values["lookahead"] == 0  # or the scheduler would hold pages for guesses


def test_layers_whose_two_scalars_differ_stop_the_start(gemma, tmp_path):
    folder = shutil.copytree(gemma, tmp_path / "uneven")
    weights = load_file(folder / "model.safetensors")
    weights["model.encoder.language_model.layers.1.layer_scalar"] += 1
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"layers\.1\.layer_scalar differs"), engine_on(folder):
        pass
