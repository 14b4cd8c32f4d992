"""With no options, a request gets the model's own result. An approximation is asked for."""

import json
import math
import random
import re

import jsonschema
import pytest
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from tests.support import copies
from tests.support.engines import Case, engine_on
from tests.support.gaps import random_gaps
from tests.support.grammars import constrained, record
from tests.support.servers import SHUFFLE
from vllm_dllm.checkpoints import checkpoint_path
from vllm_dllm.checkpoints.tasks import draw_problem
from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.decoding.presets import read_preset
from vllm_dllm.model_executor.formats.families import FAMILIES
from vllm_dllm.scheduler.json_grammars import MAX_WHITESPACE
from vllm_dllm.testing.simulator import made_up_model

SORTING = "Sort 22 15 13 1 9 10 23 21 4 5 18 12 2 17."
POLICIES = "fixed", "threshold", "asrd", "dico"


@pytest.mark.no_engine
@pytest.mark.parametrize("name", [name for name, f in FAMILIES.items() if f.pattern.bidirectional])
def test_no_family_has_an_approximate_cache_by_default(name):
    defaults = DecodingDefaults(made_up_model(True, False), FAMILIES[name].decoding)
    assert {defaults.resolve({"decoding": policy})["cache"] for policy in POLICIES} == {"none"}


class TestTinyLlada:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine():
        limits = {"max_model_len": 512, "max_num_batched_tokens": 4096}
        with engine_on(checkpoint_path("tiny-llada"), {"trace": False}, **limits) as engine:
            engine.tokenizer = engine.llm.get_tokenizer()
            yield engine

    @pytest.mark.parametrize("policy", POLICIES)
    def test_a_label_is_conditioned_on_nothing_that_the_client_does_not_see(self, engine, policy):
        prompt = engine.tokenizer.encode(SHUFFLE.prompt) + engine.tokenizer.encode('["')
        (answer,) = engine.run([Case(prompt, 1, {"decoding": policy}, {"logprobs": 4})])
        likeliest = [math.exp(each.logprob) for each in answer.logprobs[0].values()]
        assert likeliest == pytest.approx([0.1] * 4, abs=0.05)
        # ASRD looks at each token once more before it lets it go.
        assert answer.spec_decode_metrics.forward_passes <= (2 if policy == "asrd" else 1)

    def infill(self, engine, prompt, suffix, **params):
        params = SamplingParams(temperature=0, extra_args={"suffix": suffix}, **params)
        return engine.llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]

    @pytest.mark.parametrize("cap", [14, 20, 32, 256])
    def test_an_infill_ends_where_its_gap_does(self, engine, cap):
        gap, suffix = ", 9, 10, 12, 13, 15", ", 17, 18, 21, 22, 23."
        prompt = f"{SORTING}Sorted: 1, 2, 4, 5"
        answer = self.infill(engine, prompt, suffix, max_tokens=cap)
        assert (answer.text, answer.finish_reason) == (gap, "stop")

    def test_an_exact_gap_is_never_cut_and_a_prompt_may_be_empty(self, engine):
        prompt, suffix = f"{SORTING}Sorted: 1", ", 17, 18, 21, 22, 23."
        exact = self.infill(engine, prompt, suffix, min_tokens=40, max_tokens=40)
        assert (len(exact.token_ids), exact.finish_reason) == (40, "length")
        assert exact.text == engine.tokenizer.decode(exact.token_ids)
        assert self.infill(engine, "", SORTING, max_tokens=4).token_ids
        with pytest.raises(ValueError, match="it needs detokenize"):
            self.infill(engine, prompt, suffix, max_tokens=8, detokenize=False)

    def test_nine_in_ten_random_gaps_are_filled_exactly_streamed_or_not(self, engine):
        gaps, core = random_gaps(engine.tokenizer, 200), engine.llm.llm_engine
        texts = {}
        for kind in (RequestOutputKind.FINAL_ONLY, RequestOutputKind.DELTA):
            for index, gap in enumerate(gaps):
                keys = {"suffix": gap.suffix, "decoding": "threshold"}
                params = SamplingParams(
                    temperature=0, max_tokens=32, extra_args=keys, output_kind=kind
                )
                core.add_request(str(index), {"prompt_token_ids": gap.prompt}, params)
            texts[kind] = [""] * len(gaps)
            while core.has_unfinished_requests():
                for output in core.step():
                    texts[kind][int(output.request_id)] += output.outputs[0].text
        whole, streamed = texts.values()
        exact = sum(text == gap.text for text, gap in zip(whole, gaps, strict=True))
        print(f"{exact} of {len(gaps)} gaps were filled exactly.")
        assert whole == streamed and exact >= 0.9 * len(gaps)

    def test_each_stop_id_counts_once(self, engine):
        case = Case(engine.tokenizer.encode(SORTING), 64, {"decoding": "threshold"})
        case.sampling = {"stop_token_ids": list(range(300, 428))}
        assert engine.run([case])[0].finish_reason == "stop"


@pytest.mark.parametrize("policy", POLICIES)
def test_a_refresh_below_one_gives_the_exact_answers_and_fast_saves_full_passes(policy):
    rng = random.Random(0)
    with engine_on(checkpoint_path("tiny-sudoku"), {"trace": False}) as engine:
        encode = engine.llm.get_tokenizer().encode
        prompts = [encode(draw_problem("sudoku", "test", rng).prompt) for _ in range(6)]

        def run(**keys):
            keys = {**keys, "decoding": policy, "block_length": 32}
            answers = engine.run([Case(prompt, 43, keys) for prompt in prompts])
            return [a.token_ids for a in answers], [a.spec_decode_metrics for a in answers]

        cache = {key: read_preset("fast")[key] for key in ("cache", "refresh_below")}
        (exact, plain), (_, fast) = run(), run(**cache)
        assert all(report.refreshes == 0 for report in plain)
        refreshes = sum(report.refreshes for report in fast)
        assert 0 < refreshes < sum(report.forward_passes for report in plain)
        # A step that is discarded leaves no trace, even in a policy's state. Only one that is
        # certain to the last bit comes from the cache.
        refreshed, reports = run(cache="dual", refresh_below=1)
        assert sum(ours == theirs for ours, theirs in zip(refreshed, exact, strict=True)) >= 5
        assert sum(report.refreshes for report in reports) > refreshes


@pytest.mark.parametrize("backend", ["xgrammar", "guidance"])
def test_an_answer_under_a_schema_ends_and_parses(small_copy, backend):
    """The model is pushed to write whitespace, and control characters."""
    schema = record(note={"type": "string", "minLength": 2, "maxLength": 6})
    with engine_on(small_copy(copies.SDAR), structured_outputs_config={"backend": backend}) as e:
        encode = e.llm.get_tokenizer().encode
        cases = [
            Case([5], 200, {}, constrained({"json": schema}) | {"logit_bias": {token: 100}})
            for (token,) in map(encode, " \t\x01")
        ]
        for answer in e.run(cases):
            assert answer.finish_reason == "stop"
            jsonschema.validate(json.loads(answer.text), schema)
            assert max(map(len, re.findall(r"\s*", answer.text))) <= MAX_WHITESPACE
