"""Structured output, penalties and bad words, on random weights that follow no schema."""

import json
import os
import random
import threading

import pytest
import torch

from tests.support.copies import DREAM, END_OF_TEXT, FAST, LLADA, MASK, SDAR
from tests.support.engines import FOR_MASKS, Case, engine_on
from tests.support.grammars import (
    COMPACT,
    CONSTRAINTS,
    DIGIT,
    FLAG,
    REGEXES,
    SCHEMAS,
    PlainGrammar,
    constrained,
    record,
)
from tests.support.recorded import recorded_engine_on
from vllm_dllm.checkpoints import checkpoint_path
from vllm_dllm.checkpoints.tasks import draw_problem
from vllm_dllm.policies.registry import BUILT_IN

# For each of the four kinds of model. The figure in the manual is from 250.
REQUESTS = int(os.environ.get("CONSTRAINED_REQUESTS", "30"))
SMALL_CACHE = {"num_gpu_blocks_override": 24, "block_size": 16, "max_model_len": 160}
PENALTIES = [
    {"presence_penalty": 1.5},
    {"frequency_penalty": 2.0, "repetition_penalty": 1.7},
    {"repetition_penalty": 0.95, "presence_penalty": -0.2, "allowed_token_ids": [*range(60, 75)]},
    {"allowed_token_ids": [64, 65, 66], "bad_words": ["ab", "cc", "bab", "z"]},
]


@pytest.fixture(scope="class", params=[LLADA, DREAM, SDAR, FAST])
def engine(small_copy, request):
    """Half of them overlap their passes, and the cache is small enough to preempt."""
    limits = SMALL_CACHE | {"async_scheduling": request.param in (DREAM, SDAR)}
    folder, decoding = small_copy(request.param), {"block_length": 8}
    with engine_on(folder, decoding, structured_outputs_config=COMPACT, **limits) as engine:
        yield engine


def with_text_prompts(cases):
    """vLLM's detokenizer would put a prompt's broken characters into the answer's text."""
    for case in cases:
        case.prompt = [token % 90 for token in case.prompt]
    return cases


def assert_constrained_steps_match(engine, count):
    rng = random.Random(0)
    cases, grammars = engine.random_cases(count, seed=11, longest_prompt=20), []
    for case in cases:
        constraint = rng.choice([{"json": rng.choice(SCHEMAS[2:])}, {"regex": rng.choice(REGEXES)}])
        case.sampling |= constrained(constraint) | rng.choice([{}, {}, *PENALTIES[:2]])
        case.keys["confidence_from"] = "raw"  # a mask can make it exactly 1, and so a tie
        grammars.append(PlainGrammar(engine, constraint))
    engine.assert_matches_reference(cases, grammars=grammars)


class TestEveryKindOfModel:
    def test_the_engine_repairs_as_the_reference_does(self, engine):
        assert_constrained_steps_match(engine, 20)

    def test_penalties_and_banned_tokens_match_the_reference(self, engine):
        cases = with_text_prompts(engine.random_cases(12, seed=12, longest_prompt=20))
        for index, case in enumerate(cases):
            case.sampling |= PENALTIES[index // 3]
            case.keys["confidence_from"] = "raw"
        engine.assert_matches_reference(cases)
        for answer in engine.run(cases[9:]):
            assert set(answer.text) <= set("abc") and not {"ab", "cc"} & set(pairs(answer.text))

    def test_every_finished_answer_is_valid_within_the_bound_on_steps(self, engine):
        cases, checks = (
            with_text_prompts(engine.random_cases(REQUESTS, seed=13, longest_prompt=10)),
            [],
        )
        for index, case in enumerate(cases):
            constraint, check = CONSTRAINTS[(index + index // len(CONSTRAINTS)) % len(CONSTRAINTS)]
            case.sampling |= constrained(constraint) | {"logprobs": [None, None, 1][index % 3]}
            case.max_tokens = 24 if "json_object" in constraint else 72
            case.keys.pop("sub_block", None)
            checks.append(check)
        answers, finished = engine.run(cases), 0
        for case, check, answer in zip(cases, checks, answers, strict=True):
            finished += answer.finish_reason == "stop"
            assert answer.finish_reason == "length" or check(answer.text), (case, answer.text)
            assert answer.logprobs is None or len(answer.logprobs) == len(answer.token_ids)
            values = engine.defaults.resolve(case.keys, case.max_tokens)
            layout = engine.defaults.layout(values, len(case.prompt), case.max_tokens, 160)
            bound = engine.defaults.most_steps(values, layout, constrained=True)
            assert len(answer.spec_decode_metrics.frames) <= bound
        print(f"{finished} of {len(cases)} finished, and all of those are valid.")
        assert finished > 0.85 * len(cases)
        engine.assert_idle()

    def test_forced_text_costs_no_pass(self, engine):
        schema = record(a_key_that_is_longer_than_a_block=FLAG, and_another_long_one=DIGIT)
        keys = {"decoding": "fixed", "order": "left_to_right"}
        (answer,) = engine.run([Case([5], 100, keys, constrained({"json": schema}))])
        assert list(json.loads(answer.text)) == schema["required"]
        # Passes go to the first refusal, the two values, and the last token of each forced text.
        assert answer.spec_decode_metrics.forward_passes <= 7
        assert len(answer.spec_decode_metrics.fixed_at) == len(answer.token_ids) > 60

    def test_a_dead_end_fails_alone_with_its_reason(self, engine):
        stuck = constrained({"regex": "a[0-9]"}) | {"allowed_token_ids": [64, 65, END_OF_TEXT]}
        usual = Case([5], 9, {})
        failed, served = engine.requests([Case([5], 9, {}, stuck), usual])
        assert failed.outputs[0].finish_reason == "error"
        assert "No token of this model's vocabulary can continue" in failed.outputs[0].stop_reason
        assert list(served.outputs[0].token_ids) == engine.reference(usual).tokens
        engine.assert_idle()


def pairs(text):
    return [text[i : i + 2] for i in range(len(text))]


def test_graphs_hold_masks_and_penalties(small_copy):
    limits = {"max_num_seqs": 6, "max_num_batched_tokens": 128, "max_model_len": 128}
    limits["structured_outputs_config"] = COMPACT
    with recorded_engine_on(small_copy(SDAR), {"block_length": 8}, **limits) as engine:
        assert_constrained_steps_match(engine, 15)


@pytest.mark.parametrize("backend", ["guidance", "outlines"])
def test_vllms_other_backends(small_copy, backend):
    with engine_on(small_copy(SDAR), structured_outputs_config={"backend": backend}) as engine:
        cases, chosen = (
            with_text_prompts(engine.random_cases(10, seed=14)),
            CONSTRAINTS[len(SCHEMAS) :][:4] * 3,
        )
        for case, (constraint, _) in zip(cases, chosen, strict=False):
            case.max_tokens, case.sampling = 40, case.sampling | constrained(constraint)
        for answer, (_, check) in zip(engine.run(cases), chosen, strict=False):
            assert answer.finish_reason == "stop" and check(answer.text)


class TestOneModel:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(small_copy):
        with engine_on(small_copy(SDAR), structured_outputs_config=COMPACT) as engine:
            yield engine

    def test_no_request_waits_for_anothers_schema_to_compile(self, engine, monkeypatch):
        manager, compiled = engine.scheduler.structured_output_manager.manager, threading.Event()
        create = manager._create_grammar
        monkeypatch.setattr(manager, "_create_grammar", lambda *a: compiled.wait() and create(*a))
        core, prompt = engine.llm.llm_engine, {"type": "token", "prompt_token_ids": [5]}
        core.add_request("slow", prompt, Case([5], 9, {}, constrained({"json": FLAG})).params())
        core.add_request("plain", prompt, Case([5], 4, {}).params())
        ended = [o.request_id for _ in range(8) for o in core.step() if o.finished]
        compiled.set()
        assert ended == ["plain"]
        while core.has_unfinished_requests():
            texts = [output.outputs[0].text for output in core.step()]
        assert texts in (["true"], ["false"])

    def test_the_constraint_starts_where_reasoning_ends(self, engine, monkeypatch):
        free = Case([5], 30, {"decoding": "fixed"}, {"ignore_eos": True})
        (unconstrained,) = engine.tokens([free])
        marker = unconstrained[10]
        reasoning = unconstrained[: unconstrained.index(marker) + 1]

        class Reasoner:
            implicit_reasoning_end_token_ids = ()

            def __init__(self, tokenizer):
                pass

            def is_reasoning_end(self, tokens):
                return False

            def find_reasoning_end(self, tokens):
                return None

            def is_reasoning_end_streaming(self, tokens, delta):
                return marker in delta

        manager = engine.scheduler.structured_output_manager.manager
        monkeypatch.setattr(manager, "reasoner_cls", Reasoner)
        (answer,) = engine.run([Case([5], 30, free.keys, constrained({"choice": ["yes", "no"]}))])
        assert list(answer.token_ids[: len(reasoning)]) == reasoning
        assert engine.llm.get_tokenizer().decode(answer.token_ids[len(reasoning) : -1]) in "yes no"
        assert answer.finish_reason == "stop"

    def test_an_outside_policy_is_held_to_the_grammar(self, engine, monkeypatch):
        class Contrary(BUILT_IN["fixed"]):
            wants_top_k = 2

            def step(self, block, prediction, options):
                block.commit(block.masked, prediction.top_tokens[..., 1])

        monkeypatch.setitem(BUILT_IN, "contrary", Contrary)
        engine.runner.denoiser.add_policy("contrary")
        constraint, check = CONSTRAINTS[15]
        (answer,) = engine.run([Case([5], 60, {"decoding": "contrary"}, constrained(constraint))])
        assert check(answer.text)

    def test_logprob_token_ids_beside_top_logprobs(self, engine):
        asked = [{"logprob_token_ids": [70, 9]}, {"logprobs": 3}, {"logprobs": 20}]
        chosen, three, many = engine.run([Case([5], 6, {}, own) for own in asked])
        for token, own, top, wide in zip(
            chosen.token_ids, chosen.logprobs, three.logprobs, many.logprobs, strict=True
        ):
            assert set(own) == {token, 70, 9} and len(top) == 3
            for shared in own.keys() & wide.keys():
                assert own[shared].logprob == pytest.approx(wide[shared].logprob, abs=1e-4)

    def test_s2d2_under_penalties_is_left_to_right_decoding(self, engine):
        keys = {"decoding": "s2d2", "router": "always", "causal_cache": True}
        sampling = {"repetition_penalty": 1.5, "frequency_penalty": 1.0, "ignore_eos": True}
        case = Case([5, 6, 7], 24, keys, sampling | {"logprobs": 0})
        (answer,) = engine.run([case])
        engine.reference(case)
        tokens, network = list(case.prompt), engine.network
        for token, ranked in zip(answer.token_ids, answer.logprobs, strict=True):
            size = len(tokens) + 1
            causal = torch.ones(1, 1, size, size, dtype=torch.bool).tril()
            embeds = network.embed_tokens(torch.tensor([[*tokens, MASK]]))
            hidden, _ = network(embeds, torch.arange(size)[None], causal, None)
            logits = network.lm_head(hidden[0, -1]).detach()[:MASK]
            assert ranked[token].logprob == pytest.approx(
                float(logits.log_softmax(0)[token]), abs=2e-3
            )
            seen = list(set(tokens))
            logits[seen] = torch.where(logits > 0, logits / 1.5, logits * 1.5)[seen]
            logits -= torch.tensor(tokens[3:], dtype=torch.long).bincount(minlength=MASK)
            assert token == logits.argmax()
            tokens.append(token)


@pytest.mark.parametrize("name", ["tiny-llada", "tiny-sdar"])
def test_an_answer_that_is_valid_anyway_keeps_its_tokens_and_its_passes(name):
    rng = random.Random(0)
    with engine_on(checkpoint_path(name), {"trace": False}) as engine:
        tokenizer = engine.llm.get_tokenizer()
        prompts = [tokenizer.encode(draw_problem("json", "test", rng).prompt) for _ in range(10)]
        policies = [p for p in FOR_MASKS if p != "s2d2" or name == "tiny-sdar"] * 3

        def outcomes(sampling):
            cases = [
                Case(p, 64, {"decoding": d}, sampling)
                for p, d in zip(prompts, policies, strict=False)
            ]
            return [(a.text, a.spec_decode_metrics.forward_passes) for a in engine.run(cases)]

        text = {"type": "string"}
        schema = record(
            name=text, age={"type": "integer"}, job=text, city=text, pet=text, hobby=text
        )
        assert outcomes(constrained({"json": schema})) == outcomes({})
