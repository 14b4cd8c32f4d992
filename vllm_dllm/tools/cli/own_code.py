"""Run a checkpoint's own modeling code: `python own_code.py JOB.json LOGITS.pt`.

No family's code runs on the transformers 5 that vLLM needs. So this is a script, for a
process with an older release on its path, and it imports nothing of ours.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch


def load(folder: Path, dtype: torch.dtype) -> Any:
    sys.modules["kernels"] = None  # type: ignore[assignment]  # it needs a newer hub client
    from transformers import AutoModel, AutoModelForCausalLM

    auto_map = json.loads((folder / "config.json").read_bytes())["auto_map"]
    auto = AutoModelForCausalLM if "AutoModelForCausalLM" in auto_map else AutoModel
    return auto.from_pretrained(folder, torch_dtype=dtype, trust_remote_code=True)


def attention_mask(visible_ends: list[int]) -> torch.Tensor:
    """[1, 1, rows, keys]"""
    return (torch.arange(len(visible_ends)) < torch.tensor(visible_ends)[:, None])[None, None]


def logits_of(network: Any, tokens: list[int], visible_ends: list[int]) -> torch.Tensor:
    """Each family's code takes its attention pattern in its own way."""
    ids = torch.tensor([tokens], device=network.device)
    if network.config.model_type == "Fast_dLLM_Qwen":
        return network(ids, block_size=visible_ends[0]).logits[0]
    mask = attention_mask(visible_ends).to(ids.device)
    if mask.all() and network.config.model_type not in ("sdar", "sdar_moe", "llada2_moe"):
        return network(ids).logits[0]
    positions = torch.arange(len(tokens), device=ids.device)[None]
    if network.config.model_type == "llada2_moe":
        mask = mask.to(network.dtype).log()
    return network(ids, attention_mask=mask, position_ids=positions, use_cache=False).logits[0]


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_bytes())
    model = load(Path(job["folder"]), getattr(torch, job["dtype"])).to(job["device"]).eval()
    with torch.no_grad():
        torch.save([logits_of(model, *inputs).cpu() for inputs in job["inputs"]], sys.argv[2])
