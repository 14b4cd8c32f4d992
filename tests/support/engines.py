"""Start real engines, and hold them against the reference loop."""

import random
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from vllm import SamplingParams

from tests.support.processes import meanwhile
from vllm_dllm.config.sampling import Sampling
from vllm_dllm.decoding.defaults import decoding_defaults
from vllm_dllm.decoding.keys import PLAIN_PASSES
from vllm_dllm.frontend.settings import usable_policies
from vllm_dllm.policies.registry import BUILT_IN
from vllm_dllm.reference.loop import generate
from vllm_dllm.reference.s2d2 import Texts
from vllm_dllm.reference.transformers_model import load_network
from vllm_dllm.testing.checks import random_options
from vllm_dllm.tools.engine import running_engine

FILTERS = [{}, {}, {"top_k": 5}, {"top_p": 0.8}, {"min_p": 0.1}, {"top_k": 20, "top_p": 0.9}]
FOR_MASKS = [name for name in BUILT_IN if name != "renoise"]
GUESSES = 0, 1, 3, 7, 16, "auto", 2
REFRESHES = 0, 0.3, 0.6


@dataclass
class Case:
    prompt: list[int]
    max_tokens: int
    keys: dict
    sampling: dict = field(default_factory=dict)

    def params(self):
        sampling = {"temperature": 0.0, "seed": 0, **self.sampling}
        extra_args = {**self.keys, "report": True}
        return SamplingParams(max_tokens=self.max_tokens, extra_args=extra_args, **sampling)


def assert_same_steps(answer, decoded, case):
    assert list(answer.token_ids) == decoded.tokens, case
    frames = answer.spec_decode_metrics.frames
    assert len(frames) == len(decoded.steps), case
    for frame, snapshot in zip(frames, decoded.steps, strict=True):
        masked = frame["marks"]["masked"]
        shown = [None if i in masked else t for i, t in enumerate(frame["tokens"])]
        assert shown == snapshot.tokens[frame["start"] :], case


class Engine:
    def __init__(self, llm):
        self.llm, self.config = llm, llm.llm_engine.vllm_config
        self.defaults = decoding_defaults(self.config)
        self.network = None

    @property
    def scheduler(self):
        return self.llm.llm_engine.engine_core.engine_core.scheduler

    @property
    def worker(self):
        return self.llm.llm_engine.model_executor.driver_worker.worker

    @property
    def model_state(self):
        return self.worker.model_runner.model_state

    @property
    def runner(self):
        return self.worker.model_runner

    def requests(self, cases, **kwargs):
        prompts = [{"prompt_token_ids": case.prompt} for case in cases]
        params = [case.params() for case in cases]
        return self.llm.generate(prompts, params, use_tqdm=False, **kwargs)

    def run(self, cases, **kwargs):
        return [request.outputs[0] for request in self.requests(cases, **kwargs)]

    def tokens(self, cases, **kwargs):
        return [list(answer.token_ids) for answer in self.run(cases, **kwargs)]

    def load_network(self):
        if self.network is None:
            self.network = load_network(Path(self.config.model_config.model))

    def reference(self, case, grammar=None):
        model, params, keys = self.defaults.model, case.params(), dict(case.keys)
        self.load_network()
        suffix = self.llm.get_tokenizer().encode(keys.pop("suffix", ""), add_special_tokens=False)
        prediction = self.llm.get_tokenizer().encode(
            keys.pop("prediction", ""), add_special_tokens=False
        )
        blanks = self.spelled_out(keys.pop("blanks", ()))
        fixed = [index for index, token in enumerate(blanks) if token is not None]
        params.min_tokens = max(params.min_tokens, max(fixed, default=-1) + 1)
        params.all_stop_token_ids.update(model.end_ids)
        params.update_from_tokenizer(tokenizer := self.llm.get_tokenizer())
        ends = [tokenizer.eos_token_id, *model.end_ids]
        stops = [*([] if params.ignore_eos else ends), *params.stop_token_ids]
        options = self.defaults.resolve(keys, case.max_tokens)
        context = self.config.model_config.max_model_len
        sampling = Sampling.from_params(params)
        layout = self.defaults.layout(options, len(case.prompt), case.max_tokens, context)
        decoding = self.defaults.params(options, layout, prediction)
        texts = Texts(prediction, case.prompt * decoding.repeats_prompt)
        return generate(
            self.network,
            model,
            model.left_open(case.prompt),
            options,
            sampling,
            case.max_tokens,
            stops,
            context,
            suffix,
            grammar,
            texts if decoding.takes_drafts else None,
            blanks,
        )

    def spelled_out(self, blanks):
        """Each position's fixed token, or None."""
        encode = partial(self.llm.get_tokenizer().encode, add_special_tokens=False)
        parts = [encode(item) if isinstance(item, str) else [None] * item for item in blanks]
        return [token for part in parts for token in part]

    def with_blanks(self, cases, seed):
        """Texts and blanks of all lengths, some of which fill whole blocks."""
        rng, changed = random.Random(seed), []
        for case in cases:
            texts = ["".join(rng.choices("ab ", k=rng.choice([0, 1, 2, 5, 19]))) for _ in range(3)]
            blanks = [texts[0], rng.randint(1, 9), texts[1], rng.randint(0, 4), texts[2]]
            length = len(self.spelled_out(blanks))
            changed.append(replace(case, max_tokens=length, keys=case.keys | {"blanks": blanks}))
        return changed

    def references(self, cases, grammars=None):
        """Starts on them in the background. Call the result to get them."""
        self.load_network()
        pairs = list(zip(cases, grammars or [None] * len(cases), strict=True))
        return meanwhile(lambda: [self.reference(*pair) for pair in pairs])

    def assert_matches_reference(self, cases, expected=None, grammars=None):
        """Step by step, so the engine must have been started with `trace`. Returns `expected`."""
        references = None if expected else self.references(cases, grammars)
        answers, expected = self.run(cases), expected or references()
        for case, answer, decoded in zip(cases, answers, expected, strict=True):
            assert_same_steps(answer, decoded, case)
        return expected

    def preemptions(self):
        """The engine must have been started with `disable_log_stats=False`."""
        metrics = {metric.name: metric for metric in self.llm.get_metrics()}
        return metrics["vllm:num_preemptions"].value

    def assert_idle(self):
        self.tokens([Case([1], 1, {})])  # the worker hears of ended requests at its next step
        pool = self.scheduler.kv_cache_manager.block_pool
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1
        assert self.runner.denoiser.slots.held == 1
        assert not self.scheduler.requests and not self.scheduler._demands
        assert not self.scheduler._constraints

    def random_cases(self, count, seed, longest_prompt=40):
        """Every policy that the model takes, with random options and sampling."""
        rng, cases = random.Random(seed), []
        policies = [p for p in usable_policies(self.defaults) if p in BUILT_IN]
        while len(cases) < count:
            name = policies[len(cases) % len(policies)]
            keys = {"decoding": name, **random_options(BUILT_IN[name].options, rng)}
            # A cut distribution puts confidences of exactly 1 in a tie, which rounding breaks.
            sampling = {"temperature": rng.choice([0.7, 1.0, 2.0]), **rng.choice(FILTERS)}
            keys["confidence_from"] = (
                "raw" if len(sampling) > 1 else rng.choice(["raw", "sampling"])
            )
            sampling = rng.choice([{}, sampling]) | {"seed": rng.getrandbits(40)}
            if self.defaults.model.bidirectional:
                keys["cache"] = rng.choice(["none", "prefix", "dual"])
                keys["refresh_below"] = REFRESHES[len(cases) % len(REFRESHES)]
                keys["block_length"] = rng.choice([3, 8, 16, 32, "whole"])
                keys["canvas"] = rng.choice([512, 512, 20])
            if not self.defaults.model.pattern.self_conditions:
                keys["lookahead"] = GUESSES[len(cases) % len(GUESSES)]
            if rng.random() < 0.2:
                keys["sub_block"] = rng.choice([1, 2, 4])
            size = self.defaults.model.tokenizer_size
            prompt = rng.choices(range(size), k=rng.randint(1, longest_prompt))
            with suppress(ValueError):
                self.defaults.resolve(keys, max_tokens := rng.randint(1, 36))
                cases.append(Case(prompt, max_tokens, keys, sampling))
        return cases


@contextmanager
def engine_on(folder, decoding=None, **args):
    usual = {
        "dtype": "float32",
        "max_model_len": 256,
        "max_num_seqs": 32,
        "kv_cache_memory_bytes": 32 << 20,
        "enforce_eager": True,
        "additional_config": {"decoding": {"trace": True, **PLAIN_PASSES, **(decoding or {})}},
    }
    with running_engine(str(folder), **usual | args) as llm:
        yield Engine(llm)
