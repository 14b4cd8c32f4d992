"""What can be learnt from the flags that go to vLLM, without the long wait for its import."""

import argparse
import difflib
import json
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm_dllm.frontend.flags import read_decoding_config


def vllm_flags() -> set[str]:
    """vLLM spells out each of its flags in one file, so a search of the text finds them all."""
    package = find_spec("vllm")
    assert package and package.origin
    source = (Path(package.origin).parent / "engine/arg_utils.py").read_text("utf-8")
    return {*re.findall(r'"(--[\w-]+)"', source), "--config", "--decoding", "--decoding-config"}


def check_engine_flags(flags: Sequence[str], usage: str) -> None:
    """Refuse a misspelt flag. `usage` names the command's own flags, to suggest them too."""
    if not flags:
        return
    if not flags[0].startswith("-"):
        raise ValueError(f"{flags[0]!r} belongs to no flag. Quote a value that has spaces.")
    known = vllm_flags()
    for flag in flags:
        # vLLM also takes underscores, prefixes, negations and --NAME.key.
        name = re.split(r"[=.]", flag)[0].replace("_", "-")
        if name.startswith("--") and not any(_stem(k).startswith(_stem(name)) for k in known):
            close = difflib.get_close_matches(name, {*known, *re.findall(r"--[\w-]+", usage)}, 1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise ValueError(f"Neither this command nor vLLM has the flag {name}.{hint}")


def _stem(flag: str) -> str:
    return re.sub(r"^--(no-|enable-|disable-)*", "", flag)


def revision_in(flags: Sequence[str]) -> str | None:
    parser = argparse.ArgumentParser("vllm-dllm", add_help=False, allow_abbrev=False)
    parser.add_argument("--revision")
    revision: str | None = parser.parse_known_args(flags)[0].revision
    return revision


def decoding_config_in(flags: Sequence[str]) -> dict[str, Any] | None:
    """The engine's decoding keys, if --decoding-config gives any. Its file may have changed."""
    parser = argparse.ArgumentParser("vllm-dllm", add_help=False, allow_abbrev=False)
    parser.add_argument("--decoding-config", "--decoding_config")
    parser.add_argument("--additional-config", "--additional_config", type=json.loads, default={})
    given, _ = parser.parse_known_args(flags)
    if given.decoding_config is None:
        return None
    keys = given.additional_config.get("decoding", {}) | read_decoding_config(given.decoding_config)
    return keys or None
