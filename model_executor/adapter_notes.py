"""What the worker notes of each LoRA adapter, as it reads the folder."""

import json
import re
from contextlib import suppress
from pathlib import Path

from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path

from vllm_dllm.config.adapter_files import version_of
from vllm_dllm.model_executor.formats.families import Signs


class AdapterNotes:
    def __init__(self, drafting: Signs | None) -> None:
        """`drafting` tells the family's adapter that was trained only to draft, if it has one."""
        self._drafting = drafting
        self.versions: dict[int, str] = {}
        """By id, the version of the folder from which it was last loaded."""
        self.only_drafting: set[int] = set()

    def note_loading(self, lora: LoRARequest) -> None:
        self.versions[lora.lora_int_id] = version_of(lora.lora_path) or "unknown"
        self.only_drafting.discard(lora.lora_int_id)
        if self._drafting and _has_signs(lora, self._drafting):
            self.only_drafting.add(lora.lora_int_id)


def _has_signs(lora: LoRARequest, signs: Signs) -> bool:
    config = {}
    with suppress(OSError, ValueError):  # loading it will name the fault
        folder = Path(get_adapter_absolute_path(lora.lora_path))
        config = json.loads((folder / "adapter_config.json").read_bytes())
    if signs.config and all(config.get(key) == value for key, value in signs.config.items()):
        return True
    names = f"{lora.lora_name} {lora.lora_path}"
    return bool(signs.name and re.search(signs.name, names, re.IGNORECASE))
