"""A pass of each kind, reached by sending the engine the requests that need it."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

from vllm_dllm.config.traits import Pattern
from vllm_dllm.tools.rehearsal.engine import Rehearsal

_PROMPT = list(range(300, 308))
_SAMPLED = {"temperature": 1.0, "top_p": 0.9}


class Seen(NamedTuple):
    kernels: Counter[str]
    head_launches: list[tuple[int, int]]  # each one's needs, and its count of kernels
    waits: int  # for the device, beside each pass's one read-back
    totals: Counter[str]  # the scheduler's, from which the metrics come


def _generate(
    llm: Any, prompt: list[int] = _PROMPT, count: int = 1, sampling: Any = None, **keys: Any
) -> None:
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    sampling = {"temperature": 0.0, "max_tokens": 8, **(sampling or {})}
    if regex := sampling.pop("regex", None):
        sampling["structured_outputs"] = StructuredOutputsParams(regex=regex)
    params = SamplingParams(extra_args={"lookahead": 0} | keys, **sampling)
    llm.generate([{"prompt_token_ids": prompt}] * count, params, use_tqdm=False)


def _score(llm: Any, count: int = 1, length: int = 8) -> None:
    from vllm_dllm.frontend.scoring.offline import score

    score(llm, [_PROMPT] * count, [list(range(400, 400 + length))] * count, samples=2)


def _full_batch(llm: Any) -> None:
    """A request in every slot. Each takes the head's costliest path, and its eager one too."""
    count = llm.llm_engine.vllm_config.scheduler_config.max_num_seqs
    sampling = _SAMPLED | {"repetition_penalty": 1.1, "logprobs": 20, "max_tokens": 4}
    keys = {"decoding": "asrd", "anchors": 256, "probe_direction": "random", "threshold": 0}
    _generate(llm, _PROMPT[:4], count, sampling, **keys)


KINDS: dict[str, Callable[[Any], None]] = {
    "plain": _generate,
    "prefill": partial(_generate, prompt=list(range(1000, 2500))),
    "sampled": partial(_generate, sampling=_SAMPLED),
    "penalties": partial(_generate, sampling={"frequency_penalty": 0.5, "logit_bias": {7: 1.0}}),
    "wide bias": partial(_generate, sampling={"logit_bias": dict.fromkeys(range(2000), 1.0)}),
    # The greedy head predicts "a", so the answer needs repair.
    "grammar": partial(_generate, sampling={"regex": "[bc]+"}),
    "guesses": partial(_generate, decoding="fixed", lookahead=3),
    "embeddings": partial(_generate, decoding="asrd"),
    "shadow rows": partial(_generate, decoding="asrd", verify_from="mask"),
    "dico": partial(_generate, decoding="dico"),
    "logprobs": partial(_generate, sampling={"logprobs": 5}),
    "scoring": _score,
    "long scoring": partial(_score, count=2, length=1000),
    "uncaptured": partial(_generate, decoding="asrd", anchors=200),
    "full batch": _full_batch,
    "verification": partial(
        _generate, sampling=_SAMPLED, decoding="s2d2", causal_draft=True, tempering=0.9
    ),
    "drafts": partial(_generate, decoding="s2d2", prediction="a" * 8),
}


def kinds_of(pattern: Pattern) -> list[str]:
    lacking = ["verification", "drafts"] * pattern.bidirectional
    lacking += ["guesses"] * pattern.self_conditions
    return [kind for kind in KINDS if kind not in lacking]


def run_passes(rehearsal: Rehearsal, kind: str) -> Seen:
    """Raises if a pass breaks one of the GPU's rules."""
    device, graphs = rehearsal.device, rehearsal.runner.denoiser.launcher.graphs
    totals = rehearsal.llm.llm_engine.engine_core.engine_core.scheduler.decoding_stats.totals
    head_launches = []

    def count_head(needs: int, replay: Callable[[], None]) -> None:
        before = device.kernels.total()
        replay()
        head_launches.append((needs, device.kernels.total() - before))

    counting = {key: partial(count_head, key[1], graphs[key]) for key in graphs if key[0] == "head"}
    for own in totals.values():
        own.clear()
    device.kernels.clear()
    device.waits = 0
    with patch.dict(graphs, counting):
        KINDS[kind](rehearsal.llm)
    rehearsal.check_nothing_moved()
    summed = sum(map(Counter, totals.values()), Counter[str]())
    return Seen(device.kernels.copy(), head_launches, device.waits, summed)
