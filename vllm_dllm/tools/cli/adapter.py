"""The LoRA adapter of `--lora`."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM's max_lora_rank takes


@dataclass(frozen=True)
class Adapter:
    folder: Path
    rank: int
    digest: str  # training often saves new weights into the same folder

    @classmethod
    def read(cls, folder: Path) -> "Adapter":
        config, weights = folder / "adapter_config.json", sorted(folder.glob("adapter_model.*"))
        if not (config.is_file() and weights):
            raise ValueError(
                f"--lora: {folder} must be a folder with adapter_config.json and "
                "adapter_model.safetensors, as PEFT saves it."
            )
        try:
            rank = int(json.loads(config.read_bytes())["r"])
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"--lora: {config} must be JSON that gives the rank as r.") from None
        if rank > RANKS[-1]:
            raise ValueError(f"--lora: vLLM takes ranks up to {RANKS[-1]}, and this is {rank}.")
        digest = hashlib.sha256()
        for path in (config, *weights):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return cls(folder, rank, digest.hexdigest())

    def engine_args(self) -> dict[str, Any]:
        return {"enable_lora": True, "max_lora_rank": min(r for r in RANKS if r >= self.rank)}

    def request(self) -> Any:
        from vllm.lora.request import LoRARequest

        return LoRARequest(self.folder.resolve().name, 1, str(self.folder.resolve()))
