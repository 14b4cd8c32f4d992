"""The model type `vllm-dllm` of lm-evaluation-harness. Importing this module registers it."""

import logging
from typing import Any

import lm_eval.models  # noqa: F401  (the harness lists its own types only into an empty registry)
from lm_eval.api.registry import register_model
from lm_eval.models.vllm_causallms import VLLM
from tqdm import tqdm

from vllm_dllm.checkpoints import ALL_NAMES, checkpoint_path
from vllm_dllm.offline.engine import defaults_of
from vllm_dllm.scoring.copies import Estimator, log_likelihood
from vllm_dllm.scoring.greedy import are_greedy
from vllm_dllm.scoring.offline import read
from vllm_dllm.scoring.texts import BOUND, DEFAULT_SAMPLES, Pair, checked_method

logger = logging.getLogger("lm_eval.vllm_dllm")


@register_model("vllm-dllm")
class DiffusionLM(VLLM):
    """The harness's `vllm` type, with `vllm_dllm.score` for its likelihoods."""

    def __init__(
        self,
        pretrained: str,
        samples: int = DEFAULT_SAMPLES,
        method: str | None = None,
        guidance: float = 0.0,
        **kwargs: Any,
    ) -> None:
        if int(kwargs.get("data_parallel_size", 1)) > 1:
            raise ValueError("vllm-dllm takes no data_parallel_size. Use tensor_parallel_size.")
        if pretrained in ALL_NAMES:
            pretrained = str(checkpoint_path(pretrained))
            kwargs = {"dtype": "float32", "kv_cache_memory_bytes": 256 << 20, **kwargs}
        kwargs.pop("device", None)  # the harness always passes one, and vLLM chooses its own
        super().__init__(pretrained, **kwargs)
        defaults = defaults_of(self.model)
        checked = checked_method(defaults.model, method, samples, self.model_args["seed"], guidance)
        self._estimator = Estimator(self.model.llm_engine.vllm_config, defaults, checked)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        estimator, adapter = self._estimator, self.lora_request
        pairs = [self._fitted(prompt, continuation) for _, prompt, continuation in requests]
        every = read(self.model, estimator, pairs, adapter)
        progress = tqdm(every, "Scoring", total=len(pairs), disable=disable_tqdm)
        results = [(log_likelihood(own), all(r.rank == 1 for r in own)) for own in progress]
        if estimator.method.name == BOUND:
            # Perplexity's windows have no key, and need no verdict.
            unsure = [i for i, pair in enumerate(pairs) if len(pair[1]) > 1 and requests[i][0]]
            verdicts = are_greedy(self.model, estimator, [pairs[i] for i in unsure], adapter)
            for index, verdict in zip(unsure, verdicts, strict=True):
                results[index] = results[index][0], verdict
        for (key, *_), result in zip(requests, results, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def _fitted(self, prompt: list[int], continuation: list[int]) -> Pair:
        """As the harness's own types do, cut a long prompt from the left."""
        prompt = prompt or [self.prefix_token_id]
        if len(prompt) > (room := max(1, self.max_length - len(continuation))):
            logger.warning("A prompt of %d tokens is cut to its last %d.", len(prompt), room)
        return Pair(prompt[-room:], continuation)
