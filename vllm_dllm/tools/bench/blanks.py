"""Filling blanks on ModernBERT's real weights: this engine, and a loop in `transformers`."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from vllm import SamplingParams

from vllm_dllm.config.hardware import torch_device
from vllm_dllm.frontend.blanks import Blanks
from vllm_dllm.scheduler.geometry import NONE
from vllm_dllm.tools.bench.measure import Result, now
from vllm_dllm.tools.engine import running_engine

MODEL = "answerdotai/ModernBERT-base"
WORDS = {"sentence": 12, "passage": 48}
TEXTS, OPEN_SHARE, THRESHOLD, REPEATS = 16, 0.4, 0.5, 3


class Text(NamedTuple):
    items: list[str | int]
    tokens: list[int]  # NONE where open


def _texts(tokenizer: Any, length: int) -> list[Text]:
    """From Python's own documentation."""
    words = [word for word in topics["specialnames"].split() if word.strip(".,").isalpha()]
    rng, texts = random.Random(0), []

    def tokenize(_: str, text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    for first in range(0, TEXTS * length, length):
        hidden = rng.sample(range(length), round(OPEN_SHARE * length))
        spaced = enumerate(f" {word}" for word in words[first : first + length])
        items = [len(tokenize("", word)) if i in hidden else word for i, word in spaced]
        texts.append(Text(items, Blanks.parse(items, tokenize, 512).tokens))
    return texts


def _by_engine(llm: Any, texts: list[Text], at_once: int) -> int:
    """Each way of filling returns its passes."""
    keys, passes = {"decoding": "threshold", "threshold": THRESHOLD, "report": True}, 0
    for first in range(0, len(texts), at_once):
        own = [keys | {"blanks": text.items} for text in texts[first : first + at_once]]
        params = [SamplingParams(temperature=0, extra_args=each) for each in own]
        for request in llm.generate([""] * len(params), params, use_tqdm=False):
            passes += request.outputs[0].spec_decode_metrics.forward_passes
    return passes


@torch.inference_mode()
def _by_loop(model: Any, tokenizer: Any, texts: list[Text], at_once: int) -> int:
    """With several texts at once, they are padded, and a finished one leaves the batch."""
    mask, passes = tokenizer.mask_token_id, 0
    for first in range(0, len(texts), at_once):
        rows = [
            [tokenizer.cls_token_id, *text.tokens, tokenizer.sep_token_id]
            for text in texts[first : first + at_once]
        ]
        ids, present = tokenizer.pad({"input_ids": rows}, return_tensors="pt").values()
        ids, present = ids.masked_fill(ids == NONE, mask).to(model.device), present.to(model.device)
        while len(ids):
            masked, passes = ids == mask, passes + len(ids)
            logits = model(ids, attention_mask=present).logits[masked]
            confidence, candidates = torch.zeros_like(ids, dtype=torch.float32), ids.clone()
            confidence[masked], candidates[masked] = logits.float().softmax(-1).max(-1)
            chosen = (confidence > THRESHOLD).scatter(1, confidence.argmax(1, keepdim=True), True)
            ids = torch.where(chosen, candidates, ids)
            is_open = (ids == mask).any(1)
            ids, present = ids[is_open], present[is_open]
    return passes


def _timed(workload: str, runner: str, texts: list[Text], fill: Callable[[], int]) -> Result:
    started, passes = now(), fill()
    filled = sum(text.tokens.count(NONE) for text in texts)
    return Result(workload, runner, filled, now() - started, None, passes)


def measure_blanks(dtype: torch.dtype) -> list[Result]:
    """The runners take turns, since a machine drifts. Only the blanks' tokens count."""
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForMaskedLM.from_pretrained(MODEL, dtype=dtype).to(torch_device())
    limits: dict[str, Any] = {"max_model_len": 512, "kv_cache_memory_bytes": 512 << 20}
    with running_engine(MODEL, dtype=dtype, use_tqdm_on_load=False, **limits) as llm:
        loop = partial(_by_loop, model, llm.get_tokenizer())
        return [*_compare(partial(_by_engine, llm), loop, llm.get_tokenizer())]


def _compare(engine: Callable, loop: Callable, tokenizer: Any) -> Iterator[Result]:
    for kind, length in WORDS.items():
        texts = _texts(tokenizer, length)
        one, many = f"ModernBERT, 1 {kind}", f"ModernBERT, {TEXTS} {kind}s"
        turns = [
            (one, "vllm-dllm", texts, partial(engine, texts, 1)),
            (one, "research loop", texts, partial(loop, texts, 1)),
            (many, "vllm-dllm", texts, partial(engine, texts, TEXTS)),
            (many, "padded batch", texts, partial(loop, texts, TEXTS)),
        ]
        rounds = [[_timed(*turn) for turn in turns] for _ in range(REPEATS)]
        by_turn = (sorted(own, key=lambda run: run.seconds) for own in zip(*rounds, strict=True))
        results = [own[REPEATS // 2] for own in by_turn]
        yield from results
        yield replace(results[1], workload=many)  # the loop's rate is the same however many wait
