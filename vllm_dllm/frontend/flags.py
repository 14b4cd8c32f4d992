"""`--decoding` and `--decoding-config`, which fill `additional_config["decoding"]`."""

import argparse
from collections.abc import Mapping
from typing import Any

from vllm_dllm.decoding.presets import normalise, read_preset


def read_decoding_config(argument: str) -> dict[str, Any]:
    """A JSON object, or the path of a file that holds one."""
    try:
        return read_preset(argument)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("DecodingConfig", "Decoding of diffusion language models.")
    group.add_argument(
        "--decoding",
        metavar="POLICY",
        help="The default policy: fixed, threshold, asrd, dico, s2d2, renoise or an installed one.",
    )
    group.add_argument(
        "--decoding-config",
        type=read_decoding_config,
        metavar="JSON",
        help="The default options, limits and aliases: a JSON object, a JSON file's path, "
        "or a bundled preset's name.",
    )


def enforce_tool_schemas(args: argparse.Namespace | None) -> None:
    """vLLM's default enforces a tool's schema only with `strict`, which few clients send."""
    if args is not None and getattr(args, "tool_strict_level", "") is None:
        args.tool_strict_level = "parameter"


def decoding_in(additional_config: Mapping[str, Any]) -> dict[str, Any]:
    keys = additional_config.get("decoding", {})
    if not isinstance(keys, Mapping):
        raise ValueError('additional_config["decoding"] must be like {"decoding": "asrd"}.')
    return normalise(keys)


def with_decoding(additional_config: dict[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, with `keys` laid over the decoding keys that it has."""
    return additional_config | {"decoding": decoding_in(additional_config) | normalise(keys)}


def decoding_keys(args: argparse.Namespace) -> dict[str, Any] | None:
    """None if neither flag was given."""
    keys = getattr(args, "decoding_config", None)
    if name := getattr(args, "decoding", None):
        return {**(keys or {}), "decoding": name}
    return keys
