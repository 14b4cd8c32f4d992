"""What sampling costs in the head, beside greedy decoding. Run this module with `python -m`."""

import timeit
from collections.abc import Callable

import torch
from torch import Tensor

from vllm_dllm.config.hardware import describe_hardware, torch_device
from vllm_dllm.config.traits import BLOCK_CAUSAL, ModelTraits
from vllm_dllm.kernels import head, head_torch
from vllm_dllm.tools.tables import print_table

WORDS, ROWS = 151936, {"cpu": 32, "cuda": 512}
MODEL = ModelTraits(BLOCK_CAUSAL, 151669, (), vocab_size=WORDS, tokenizer_size=151670)
# Temperature, min-p, top-k and top-p.
SAMPLING = {
    "greedy": None,
    "temperature 0.8": (0.8, 0, WORDS, 1),
    "with top-k 50": (0.8, 0, 50, 1),
    "with top-p 0.9": (0.8, 0, WORDS, 0.9),
    "with both": (0.8, 0, 50, 0.9),
}


def milliseconds(predict: Callable[..., Tensor], logits: Tensor, sampling: tuple | None) -> float:
    """The best of five. The logits are bfloat16, which no head overwrites."""
    filters = None
    if sampling:
        columns = logits.new_tensor([*sampling, 0], dtype=torch.float32)[:, None]
        key = torch.arange(len(logits), device=logits.device)
        filters = head.Filters._make([*columns.repeat(1, len(logits)), key])
    return 1e3 * min(timeit.repeat(lambda: predict(logits, filters, MODEL).cpu(), number=1))


def main() -> None:
    device = torch_device()
    rows = ROWS[device.type]
    random = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(rows, WORDS, generator=random)).to(device, torch.bfloat16)
    print(f"{describe_hardware()}; {rows} rows of {WORDS} logits\n")
    fast = {name: milliseconds(head.predict, logits, s) for name, s in SAMPLING.items()}
    print_table(
        [
            {
                "decoding": name,
                "ms": f"{fast[name]:.1f}",
                "times greedy": f"{fast[name] / fast['greedy']:.1f}",
                "plain twin, ms": f"{milliseconds(head_torch.predict, logits, sampling):.1f}",
            }
            for name, sampling in SAMPLING.items()
        ]
    )


if __name__ == "__main__":
    main()
