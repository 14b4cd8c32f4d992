"""`--decoding` and `--decoding-config`, which fill `additional_config["decoding"]`."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

PRESET_VERSION = 1


def read_decoding_config(argument: str) -> dict[str, Any]:
    """A JSON object, or the path of a file that holds one."""
    try:
        inline = argument.lstrip().startswith(("{", "["))
        keys = json.loads(argument if inline else Path(argument).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {argument!r} as JSON: {error}") from None
    if not isinstance(keys, dict):
        raise argparse.ArgumentTypeError('expected a JSON object, such as {"window": 2}')
    version = keys.pop("version", PRESET_VERSION)
    if version not in (PRESET_VERSION, str(PRESET_VERSION)):
        raise argparse.ArgumentTypeError(
            f"the preset has version {version!r}, and this release reads {PRESET_VERSION}"
        )
    return keys


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("DecodingConfig", "Decoding of diffusion language models.")
    group.add_argument(
        "--decoding",
        metavar="POLICY",
        help="The default policy: fixed, threshold, asrd, dico, s2d2 or an installed one.",
    )
    group.add_argument(
        "--decoding-config",
        type=read_decoding_config,
        metavar="JSON",
        help="The default options, as a JSON object or the path of a JSON file.",
    )


def with_decoding(additional_config: dict[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, with `keys` laid over the decoding keys that it has."""
    return additional_config | {"decoding": {**additional_config.get("decoding", {}), **keys}}


def decoding_keys(args: argparse.Namespace) -> dict[str, Any]:
    keys = dict(getattr(args, "decoding_config", None) or {})
    if name := getattr(args, "decoding", None):
        keys["decoding"] = name
    return keys
