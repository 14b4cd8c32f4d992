"""Edit a text on real weights, with a prediction that is right but for two edits.

SmolLM2-135M-Instruct runs as a converted model, and then in `transformers`. Both are greedy and in
float32, and each figure is the median of three runs.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from vllm_dllm import report_of
from vllm_dllm.tools.engine import running_engine

T = TypeVar("T")
MODEL, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 160
CONVERTED = {"architectures": ["BlockDiffusionForCausalLM"], "mask_token_id": 16, "block_size": 8}
EXACT = {"decoding": "s2d2", "router": "always", "causal_cache": True}
QUESTION = "Write a Python class for a stack, with push, pop and peek. Explain each method."


def with_two_edits(text: str) -> str:
    """It gains some words a third of the way in, and loses some at two thirds."""
    words = text.split(" ")
    first, second = len(words) // 3, 2 * len(words) // 3
    inserted = ["(this", "was", "never", "said)"]
    return " ".join(words[:first] + inserted + words[first:second] + words[second + 3 :])


def timed(run: Callable[[], T]) -> tuple[T, float]:
    seconds = []
    for _ in range(3):
        started, result = time.perf_counter(), run()
        seconds.append(time.perf_counter() - started)
    return result, statistics.median(seconds)


def main() -> None:
    from vllm import SamplingParams

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    turns = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids, theirs = timed(
        lambda: model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)
    )
    expected = ids[0, len(prompt) :].tolist()
    keys = EXACT | {"prediction": with_two_edits(tokenizer.decode(expected))}
    params = SamplingParams(max_tokens=NEW_TOKENS, temperature=0, extra_args=keys)

    limits: dict[str, Any] = {"max_model_len": 1024, "kv_cache_memory_bytes": 256 << 20}
    limits["enable_prefix_caching"] = False
    with running_engine(MODEL, dtype="float32", hf_overrides=CONVERTED, **limits) as llm:
        (request,), ours = timed(lambda: llm.generate([prompt], params, use_tqdm=False))
    (answer,) = request.outputs
    report, count = report_of(answer), len(expected)
    print(f"The tokens are {'equal' if list(answer.token_ids) == expected else 'NOT equal'}.")
    print(f"{count} tokens in {report.forward_passes} passes. {report.prediction_usage}")
    print(
        f"{count / ours:.0f} tokens/s against {count / theirs:.0f}, which is {theirs / ours:.1f}x."
    )


if __name__ == "__main__":
    main()
