"""The model type `vllm-dllm` of lm-evaluation-harness. Importing this module registers it."""

import logging
from collections import defaultdict
from typing import Any

import lm_eval.models  # noqa: F401  (the harness lists its own types only into an empty registry)
from lm_eval.api.registry import register_model
from lm_eval.models.vllm_causallms import VLLM
from tqdm import tqdm

from vllm_dllm.checkpoints import ALL_NAMES, TOY_ARGUMENTS, checkpoint_path
from vllm_dllm.decoding.defaults import defaults_of
from vllm_dllm.frontend.report import report_of
from vllm_dllm.frontend.scoring.copies import Estimator, log_likelihood
from vllm_dllm.frontend.scoring.greedy import are_greedy
from vllm_dllm.frontend.scoring.offline import read
from vllm_dllm.frontend.scoring.texts import BOUND, DEFAULT_SAMPLES, Pair, checked_method
from vllm_dllm.scoring.model_args import BadModelArgs, with_setting

logger = logging.getLogger("lm_eval.vllm_dllm")


@register_model("vllm-dllm")
class DiffusionLM(VLLM):
    """The harness's `vllm` type, with `vllm_dllm.score` for its likelihoods.

    It also takes a setting as `decoding`, and counts each generative task's passes.
    """

    def __init__(
        self,
        pretrained: str,
        samples: int = DEFAULT_SAMPLES,
        method: str | None = None,
        guidance: float | None = None,
        **kwargs: Any,
    ) -> None:
        if int(kwargs.get("data_parallel_size", 1)) > 1:
            raise BadModelArgs("vllm-dllm takes no data_parallel_size. Use tensor_parallel_size.")
        kwargs = with_setting(kwargs, [] if guidance is None else ["guidance"])
        if pretrained in ALL_NAMES:
            pretrained = str(checkpoint_path(pretrained))
            kwargs = TOY_ARGUMENTS | kwargs
        kwargs.pop("device", None)  # the harness always passes one, and vLLM chooses its own
        super().__init__(pretrained, **kwargs)
        defaults = defaults_of(self.model)
        seed = self.model_args["seed"]
        checked = checked_method(defaults.model, method, samples, seed, guidance or 0.0)
        self._estimator = Estimator(self.model.llm_engine.vllm_config, defaults, checked)
        self._task: str | None = None  # whose requests are being answered
        self._generated: dict[str | None, dict[str, Any]] = {}

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """One task at a time, so that each gets its own counts."""
        by_task = defaultdict(list)
        texts: dict[int, str] = {}
        for index, request in enumerate(requests):
            by_task[request.task_name].append(index)
        for task, indices in by_task.items():
            self._task = task
            answers = super().generate_until([requests[i] for i in indices], disable_tqdm)
            texts.update(zip(indices, answers, strict=True))
        return [texts[index] for index in range(len(requests))]

    def _model_generate(
        self, requests: list[list[int]], generate: bool = False, sampling_params: Any = None
    ) -> list[Any]:
        """Only `generate_until` comes here, and it gives each request its own parameters."""
        defaults = defaults_of(self.model)
        for params in sampling_params:
            keys = defaults.with_plain_passes(params.extra_args or {})
            params.extra_args = keys | {"report": True}
        outputs = super()._model_generate(requests, generate, sampling_params)
        counts = dict.fromkeys(["answers", "tokens", "forward_passes", "rows"], 0)
        entry = self._generated.setdefault(self._task, counts)
        for answer in (answer for output in outputs for answer in output.outputs):
            entry["answers"] += 1
            entry["tokens"] += len(answer.token_ids)
            entry["forward_passes"] += report_of(answer).forward_passes
            entry["rows"] += report_of(answer).rows
        entry["tokens_per_pass"] = entry["tokens"] / entry["forward_passes"]
        entry["rows_per_token"] = entry["rows"] / entry["tokens"]
        entry["options"] = defaults.resolve(keys, params.max_tokens)
        del entry["options"]["report"]
        return outputs

    def get_model_info(self) -> dict[str, Any]:
        """The harness asks once all tasks have run, and adds this to its results' `config`."""
        for task, entry in self._generated.items():
            figures = (
                entry["options"]["decoding"],
                entry["tokens_per_pass"],
                entry["rows_per_token"],
            )
            logger.info("%s under %s: %.2f tokens per pass, %.1f rows per token", task, *figures)
        return {"decoding_by_task": self._generated}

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
        model = defaults_of(self.model).model
        prompt = model.left_open(prompt) or [self.prefix_token_id]
        room = max(1, self.max_length - len(continuation) - len(model.closing_ids))
        if len(prompt) > room:
            logger.warning("A prompt of %d tokens is cut to its last %d.", len(prompt), room)
        return Pair(prompt[-room:], continuation, model.closing_ids)
