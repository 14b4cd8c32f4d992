"""Read presets: decoding keys as a JSON object, or in a file that holds one."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_dllm.decoding.api_keys import API_KEYS, digests_of, shown

PRESET_VERSION = 1
_BUNDLED = Path(__file__).parent / "bundled"


def normalise(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in keys.items()}


def bundled_presets() -> list[str]:
    return sorted(path.stem for path in _BUNDLED.glob("*.json"))


def read_preset(argument: str) -> dict[str, Any]:
    return expand_preset(*_read_object(argument, Path()))


def _read_object(argument: str, folder: Path) -> tuple[dict[str, Any], Path]:
    """`argument` is JSON, a path from `folder`, or a bundled preset's name. Returns its keys, and
    the folder from which the paths in them start."""
    inline = argument.lstrip().startswith(("{", "["))
    path = None if inline else folder / Path(argument).expanduser()
    if path and not path.is_file() and argument.lower() in bundled_presets():
        path = _BUNDLED / f"{argument.lower()}.json"
    try:
        keys = json.loads(path.read_bytes() if path else argument)
    except (OSError, ValueError) as error:
        names = ""
        if isinstance(error, OSError):
            names = f". Bundled presets: {', '.join(bundled_presets())}"
        raise ValueError(f"cannot read {shown(argument, 4096)} as JSON: {error}{names}") from None
    if not isinstance(keys, dict):
        raise ValueError(f'{shown(argument)} must be a JSON object, such as {{"window": 2}}')
    return keys, path.parent if path else folder


def expand_preset(keys: Mapping[str, Any], folder: Path = Path()) -> dict[str, Any]:
    """Check and drop the version, read the files that aliases name, and digest their keys."""
    keys = _without_version(keys)
    if API_KEYS in keys:
        raise ValueError(f"{API_KEYS} belongs in an alias. The operator's key is --api-key")
    if isinstance(aliases := keys.get("aliases"), Mapping):
        keys["aliases"] = {name: _alias(name, value, folder) for name, value in aliases.items()}
    return keys


def _without_version(keys: Mapping[str, Any]) -> dict[str, Any]:
    keys = normalise(keys)
    version = keys.pop("version", PRESET_VERSION)
    if version not in (PRESET_VERSION, str(PRESET_VERSION)):
        raise ValueError(
            f"the preset has version {version!r}, and this release reads {PRESET_VERSION}"
        )
    return keys


def _alias(name: str, value: Any, folder: Path) -> dict[str, Any]:
    try:
        if isinstance(value, str | Path):
            value = _read_object(str(value), folder)[0]
        if not isinstance(value, Mapping):
            raise ValueError(f"it must be decoding keys or a preset's path, not {shown(value)}")
        keys = _without_version(value)
        return keys | ({API_KEYS: digests_of(keys[API_KEYS])} if API_KEYS in keys else {})
    except ValueError as error:
        raise ValueError(f"Alias {name!r}: {error}.") from None
