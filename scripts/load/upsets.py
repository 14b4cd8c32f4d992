"""What an operator does to a server under load: pauses it, and loses an adapter's folder."""

import asyncio
import json
from itertools import cycle
from pathlib import Path

import aiohttp
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from vllm_dllm.checkpoints import checkpoint_path

ADAPTERS = ("first", "second", "third")
"""The server keeps two in memory, so it must read their folders again and again."""
_RANK = 8


def write_adapters(model: str, root: Path) -> None:
    """Random ones, for the first layer's queries."""
    with safe_open(checkpoint_path(model) / "model.safetensors", "pt") as weights:
        key = min(name for name in weights.keys() if name.endswith("q_proj.weight"))  # noqa: SIM118
        rows, columns = weights.get_slice(key).get_shape()
    generator, layer = torch.Generator().manual_seed(0), key.removesuffix(".weight")
    for name in ADAPTERS:
        tensors = {
            f"base_model.model.{layer}.lora_{factor}.weight": (
                torch.randn(shape, generator=generator) / 8
            )
            for factor, shape in (("A", (_RANK, columns)), ("B", (rows, _RANK)))
        }
        (root / name).mkdir()
        save_file(tensors, root / name / "adapter_model.safetensors")
        config = {"r": _RANK, "lora_alpha": _RANK, "target_modules": ["q_proj"]}
        (root / name / "adapter_config.json").write_text(json.dumps(config))


class Upsets:
    """A count is odd while its upset lasts, so a client can tell if one touched its request."""

    def __init__(self, http: aiohttp.ClientSession, adapters: Path) -> None:
        self._http, self._adapters = http, adapters
        self._modes, self._names = cycle(("keep", "wait", "abort")), cycle(ADAPTERS)
        self.counts = {"pause": 0, "adapter": 0}
        self._over = {kind: asyncio.Event() for kind in self.counts}

    def happened(self, kind: str, counts_before: dict[str, int]) -> bool:
        return self.counts[kind] != counts_before[kind] or self.counts[kind] % 2 == 1

    async def wait_for_the_end(self, kind: str) -> None:
        if self.counts[kind] % 2:
            await self._over[kind].wait()

    async def cause(self, kind: str) -> None:
        if self.counts[kind] % 2:
            return
        self.counts[kind] += 1
        self._over[kind].clear()
        try:
            await (self._pause() if kind == "pause" else self._lose_an_adapter())
        finally:
            self.counts[kind] += 1
            self._over[kind].set()

    async def _pause(self) -> None:
        for path in (f"/pause?mode={next(self._modes)}", "/resume"):
            async with self._http.post(path) as reply:
                reply.raise_for_status()

    async def _lose_an_adapter(self) -> None:
        folder = self._adapters / next(self._names)
        hidden = folder.rename(self._adapters / "hidden")
        await asyncio.sleep(1)
        hidden.rename(folder)
