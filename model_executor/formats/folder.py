"""Name the damaged file in a checkpoint's folder. The loaders' own errors do not."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

_INDEX = "model.safetensors.index.json"
_TOKENIZER_FILES = (
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)
_REMEDY = "Download or copy it again."


def check_weights(folder: Path) -> None:
    """Reads only the files' headers, which state their lengths."""
    if (folder / "generation_config.json").is_file():  # vLLM would go on without its end tokens
        _read_json(folder / "generation_config.json")
    files = sorted(folder.glob("model*.safetensors"))
    if (folder / _INDEX).is_file():
        shards = _read_json(folder / _INDEX).get("weight_map", {}).values()
        files = [folder / name for name in sorted(set(shards))]
    for file in files:
        _require(file)
        try:
            safe_open(file, "pt")
        except SafetensorError as error:
            raise ValueError(f"{file} is cut short or damaged ({error}). {_REMEDY}") from None


def check_tokenizer(folder: Path) -> None:
    """Given no vocabulary, transformers makes up an empty one, and every answer is blank."""
    for name in _TOKENIZER_FILES:
        if (folder / name).is_file():
            _read_json(folder / name)
    _require(folder / "tokenizer_config.json")
    if any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "*.model", "*.tiktoken")):
        return
    pair = folder / "vocab.json", folder / "merges.txt"
    for file in pair if any(map(Path.is_file, pair)) else [folder / "tokenizer.json"]:
        _require(file)


def _require(file: Path) -> None:
    if not file.is_file():
        raise ValueError(f"The checkpoint lacks {file}. {_REMEDY}")


def _read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is cut short or damaged ({error}). {_REMEDY}") from None
