"""`vllm_dllm.score`."""

from collections.abc import Iterator, Sequence
from typing import Any

from vllm_dllm.decoding.defaults import defaults_of
from vllm_dllm.frontend.scoring.copies import Batch, Estimator, Reading, log_likelihood
from vllm_dllm.frontend.scoring.texts import (
    DEFAULT_SAMPLES,
    Pair,
    Text,
    checked_method,
    encode_pairs,
)


def score(
    llm: Any,
    prompts: Text | Sequence[Text],
    continuations: Text | Sequence[Text],
    *,
    samples: int = DEFAULT_SAMPLES,
    seed: int = 0,
    method: str | None = None,
    guidance: float = 0.0,
    lora_request: Any = None,
) -> list[float]:
    """The log-likelihood of each continuation, given its prompt, in nats.

    `llm` is a `vllm.LLM`. A text is a string or token ids, and a prompt may be chat messages too.
    One prompt may stand for all.
    `method` is "bound", a lower bound estimated from at most `samples` masked copies, or
    "left_to_right", which is exact and the default on a block-causal model. `guidance` is the
    scale of classifier-free guidance, on a bidirectional model.
    """
    defaults = defaults_of(llm)
    checked = checked_method(defaults.model, method, samples, seed, guidance)
    estimator = Estimator(llm.llm_engine.vllm_config, defaults, checked)
    pairs = encode_pairs(prompts, continuations, llm.get_tokenizer(), defaults.model)
    return [log_likelihood(readings) for readings in read(llm, estimator, pairs, lora_request)]


def read(
    llm: Any, estimator: Estimator, pairs: Sequence[Pair], lora_request: Any
) -> Iterator[list[Reading]]:
    """Each pair's readings."""
    estimator.check(pairs)
    for batch in estimator.batches(pairs):
        yield from run_batch(llm, batch, lora_request)


def run_batch(llm: Any, batch: Batch, lora_request: Any, likeliest: int = 0) -> list[list[Reading]]:
    outputs = []
    if batch.requests:
        prompts, params = map(list, zip(*batch.inputs(likeliest), strict=True))
        outputs = llm.generate(prompts, params, use_tqdm=False, lora_request=lora_request)
    return batch.readings(outputs)
