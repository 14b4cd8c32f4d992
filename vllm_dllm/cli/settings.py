"""A setting is the flat keys of one way to decode, such as `asrd:window=3`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from vllm_dllm.config.decoding import DecodingDefaults
from vllm_dllm.frontend.flags import read_decoding_config
from vllm_dllm.policies.registry import policy_names

Setting = dict[str, Any]
BASELINE: Setting = {"decoding": "fixed", "tokens_per_step": 1}


def parse_setting(text: str) -> Setting:
    if text.lstrip().startswith("{") or text.lower().endswith(".json"):
        return read_decoding_config(text)
    name, _, options = text.partition(":")
    setting = {"decoding": name.strip()}
    for option in filter(str.strip, options.split(",")):
        key, equals, value = option.partition("=")
        if not equals:
            raise ValueError(f"In {text!r}, write {option!r} as name=value.")
        setting[key.strip()] = value.strip()
    return setting


def label_of(setting: Setting) -> str:
    options = ",".join(f"{key}={value}" for key, value in setting.items() if key != "decoding")
    return f"{setting.get('decoding', 'default')}:{options}".removesuffix(":")


def usable_policies(defaults: DecodingDefaults) -> list[str]:
    usable = []
    for name in policy_names():
        with suppress(ValueError):
            usable.append(defaults.resolve({"decoding": name})["decoding"])
    return usable


def checked_settings(given: Sequence[Setting], defaults: DecodingDefaults) -> dict[str, Setting]:
    """By label. With none given, every policy that the model takes."""
    settings = given or [{"decoding": name} for name in usable_policies(defaults)]
    for setting in settings:
        defaults.resolve(setting)
    return {label_of(setting): setting for setting in settings}
