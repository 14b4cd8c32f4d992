"""The benchmark's suites. Each runner has a process to itself, so that memory is its own."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from vllm_dllm.checkpoints import NAMES, checkpoint_path
from vllm_dllm.checkpoints.tasks import draw_problems
from vllm_dllm.config.hardware import torch_device
from vllm_dllm.decoding.defaults import DecodingDefaults, defaults_of
from vllm_dllm.tools.bench import llama_cpp, shapes
from vllm_dllm.tools.bench.measure import Result, Workload, in_own_process, now
from vllm_dllm.tools.engine import running_engine

Loop = tuple[Workload, str, int, bool]  # and the runner's name, its batch size, whether cached
_LIMITS: dict[str, Any] = {
    "max_num_seqs": 160,
    "max_num_batched_tokens": 8192,
    "kv_cache_memory_bytes": 256 << 20,
    "use_tqdm_on_load": False,
}
_DUAL: dict[str, Any] = {"cache": "dual"}


def _median(workload: Workload, measure: Callable[..., list[Result]], *args: Any) -> list[Result]:
    runs = [measure(*args) for _ in range(workload.repeats)]
    return sorted(runs, key=lambda results: results[0].seconds)[len(runs) // 2]


def _engine(
    folder: Path, dtype: torch.dtype, workloads: list[Workload]
) -> tuple[DecodingDefaults, list[Result]]:
    from vllm_dllm.tools.bench.engine import measure_engine

    with running_engine(str(folder), dtype=dtype, **_LIMITS) as llm:
        return defaults_of(llm), [r for w in workloads for r in _median(w, measure_engine, llm, w)]


def _lookahead(
    folder: Path, dtype: torch.dtype, mode: dict[str, Any], workloads: list[Workload]
) -> list[Result]:
    from vllm_dllm.tools.bench.engine import measure_lookahead

    with running_engine(str(folder), mode, dtype=dtype, **_LIMITS) as llm:
        return [result for workload in workloads for result in measure_lookahead(llm, workload)]


def _loops(
    folder: Path, dtype: torch.dtype, defaults: DecodingDefaults, loops: list[Loop]
) -> list[Result]:
    import transformers

    from vllm_dllm.reference.transformers_model import TransformersModel, load_backbone
    from vllm_dllm.tools.bench.loops import measure_loop

    transformers.logging.disable_progress_bar()
    network = TransformersModel(load_backbone(folder, dtype).to(torch_device()))

    def measure(*loop: Any) -> list[Result]:
        return [measure_loop(network, defaults.model, *loop)]

    first = loops[0][0]
    keys = first.keys | {"tokens_per_step": first.keys["block_length"]}
    measure(replace(first, prompts=[first.prompts[0][:8]], new_tokens=1, keys=keys), "warm-up")
    return [_median(loop[0], measure, *loop)[0] for loop in loops]


def _reference(folder: Path, defaults: DecodingDefaults, workload: Workload) -> Result:
    """It always runs in float32, on the CPU."""
    from vllm_dllm.config.sampling import Sampling
    from vllm_dllm.reference.loop import generate
    from vllm_dllm.reference.model import DenseModel

    network, model = DenseModel.load(folder), defaults.model
    settings = defaults.resolve(workload.keys), Sampling(), workload.new_tokens, model.end_ids

    def measure() -> list[Result]:
        started = now()
        runs = [generate(network, model, prompt, *settings) for prompt in workload.prompts]
        tokens, passes = sum(len(r.tokens) for r in runs), sum(len(r.steps) for r in runs)
        return [Result(workload.name, "reference loop", tokens, now() - started, None, passes)]

    return _median(workload, measure)[0]


def _random_prompts(requests: int, length: int) -> list[list[int]]:
    rng = random.Random(0)
    return [rng.choices(range(shapes.END), k=length) for _ in range(requests)]


def _task_prompts(name: str) -> list[list[int]]:
    tokenizer = Tokenizer.from_file(str(checkpoint_path(name) / "tokenizer.json"))
    return [tokenizer.encode(problem.prompt).ids for problem in draw_problems(256)]


def _first(count: int, workload: Workload) -> Workload:
    """A loop's rate does not depend on how many prompts wait, so a sample of them will do."""
    return replace(workload, prompts=workload.prompts[:count])


@dataclass(frozen=True)
class Suites:
    workspace: Path
    layers: int
    dtype: torch.dtype

    @cache  # noqa: B019  (there is one instance)
    def _real_shape(self, family: str) -> Path:
        return shapes.write_real_shape(family, self.layers, self.workspace / family)

    def _compare(
        self, folder: Path, workloads: list[Workload], loops: list[Loop]
    ) -> Iterator[Result]:
        defaults, results = in_own_process(_engine, folder, self.dtype, workloads)
        yield from results
        if loops:
            yield from in_own_process(_loops, folder, self.dtype, defaults, loops)

    def policies(self) -> Iterator[Result]:
        """16 requests under each policy. Random weights are never confident, so the pace is set."""
        for family, names in (("llada", "fixed threshold asrd dico"), ("sdar", "s2d2")):
            pace = {"tokens_per_step": 4, **_DUAL} if family == "llada" else {"tokens_per_step": 2}
            workloads = [
                Workload(
                    f"{family} shape, 16 requests, {name}",
                    _random_prompts(16, 32),
                    32,
                    {"decoding": name, **pace} | ({"max_remasks": 1} if name == "asrd" else {}),
                )
                for name in names.split()
            ]
            yield from self._compare(self._real_shape(family), workloads, [])

    def bidirectional(self) -> Iterator[Result]:
        keys = {"decoding": "fixed", "tokens_per_step": 1, "block_length": 32, **_DUAL}
        workload = Workload(
            "llada shape, prompt 512, dual cache", _random_prompts(1, 512), 128, keys
        )
        loops = [
            (workload, "plain loop, dual cache", 1, True),
            (workload, "research loop", 1, False),
        ]
        yield from self._compare(folder := self._real_shape("llada"), [workload], loops)
        if llama_cpp.is_available():
            yield llama_cpp.measure_llama_cpp(folder, self.dtype, workload)

    def block_causal(self) -> Iterator[Result]:
        keys = {"decoding": "fixed", "tokens_per_step": 2, "block_length": 4}
        one = Workload("sdar shape, 1 request", _random_prompts(1, 64), 128, keys)
        many = Workload("sdar shape, 16 requests", _random_prompts(16, 64), 128, keys)
        loops = [(one, "research loop", 1, True), (_first(2, many), "research loop", 1, True)]
        loops += [(many, "padded batch", 16, True)]
        yield from self._compare(self._real_shape("sdar"), [one, many], loops)

    def blanks(self) -> Iterator[Result]:
        from vllm_dllm.tools.bench.blanks import measure_blanks

        yield from in_own_process(measure_blanks, self.dtype)

    def bundled(self) -> Iterator[Result]:
        """Answers take from 2 to 64 passes, so clients keep sending, to keep the batch full."""
        for name in NAMES:
            folder = checkpoint_path(name)
            mode = {"block_length": 32, **_DUAL} if name == "tiny-llada" else {"block_length": 16}
            prompts = _task_prompts(name)
            threshold, fixed, asrd = workloads = [
                Workload(
                    f"{name}, {clients} clients, {keys['decoding']}",
                    prompts[:count],
                    64,
                    mode | keys,
                    to_the_limit=False,
                    repeats=3,
                    clients=clients,
                )
                for clients, count, keys in (
                    (64, 256, {"decoding": "threshold", "threshold": 0.9}),
                    (64, 128, {"decoding": "fixed"}),
                    (32, 256, {"decoding": "asrd"}),
                )
            ]
            defaults, results = in_own_process(_engine, folder, self.dtype, workloads)
            loops = [(_first(16, w), "research loop", 1, False) for w in (threshold, fixed)]
            loops += [(_first(64, w), "padded batch", 64, False) for w in (threshold, fixed)]
            yield from results + in_own_process(_loops, folder, self.dtype, defaults, loops)
            yield in_own_process(_reference, folder, defaults, _first(64, asrd))

    def lookahead(self) -> Iterator[Result]:
        """The toys' guesses hit as a trained model's do. The real shape's rows cost as one's do."""
        short = {"block_length": 4}
        toys = ("tiny-sdar", short, "fixed threshold s2d2"), ("tiny-llada", _DUAL, "fixed")
        for name, mode, policies in toys:
            prompts, workloads = _task_prompts(name), []
            for policy, (clients, count) in product(policies.split(), ((1, 12), (64, 128))):
                title, keys = f"{name}, {policy}, {clients} at once", {"decoding": policy}
                workloads.append(Workload(title, prompts[:count], 64, keys, False, 3, clients))
            yield from in_own_process(
                _lookahead, checkpoint_path(name), self.dtype, mode, workloads
            )
        workloads = [
            Workload(
                f"sdar shape, {policy}, {n} at once",
                _random_prompts(n, 32),
                32,
                {"decoding": policy},
                repeats=3,
            )
            for policy, n in (("fixed", 1), ("threshold", 1), ("s2d2", 1), ("fixed", 16))
        ]
        yield from in_own_process(
            _lookahead, self._real_shape("sdar"), self.dtype, short, workloads
        )

    def scaling(self) -> Iterator[Result]:
        keys = {"decoding": "fixed", "tokens_per_step": 2}
        workloads = [
            Workload(f"sdar shape, {n} x prompt {length}", _random_prompts(n, length), 16, keys)
            for n, length in ((16, 16), (160, 16), (2, 200), (2, 2000))
        ]
        yield from self._compare(self._real_shape("sdar"), workloads, [])

    def scoring(self) -> Iterator[Result]:
        from vllm_dllm.tools.bench.scoring import measure_authors_loop, measure_score

        for measure in (measure_score, measure_authors_loop):
            yield from in_own_process(measure, self._real_shape("llada"), self.dtype)
