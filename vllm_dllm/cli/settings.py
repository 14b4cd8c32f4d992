"""A setting is the flat keys of one way to decode, such as `asrd:window=3`."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import product
from typing import TYPE_CHECKING, Any

from vllm_dllm.frontend.flags import read_decoding_config

if TYPE_CHECKING:  # the policies import torch, which takes seconds
    from vllm_dllm.config.decoding import DecodingDefaults

Setting = dict[str, Any]
BASELINE: Setting = {"decoding": "fixed", "tokens_per_step": 1}
THRESHOLD_CURVE = "threshold:threshold=0.3,0.5,0.6,0.7,0.8,0.9,0.95,0.99"


def parse_setting(text: str) -> Setting:
    if text.lstrip().startswith("{") or text.lower().endswith(".json"):
        return read_decoding_config(text)
    setting, *others = _expand(text)
    if others:
        raise ValueError(f"{text!r} gives an option several values, which is for --sweep.")
    return setting


def parse_sweeps(texts: Sequence[str], with_baseline: bool) -> list[Setting]:
    """The curve of `threshold` comes first, unless one of them sweeps that policy itself."""
    texts = [THRESHOLD_CURVE if text.strip().lower() == "threshold" else text for text in texts]
    settings = [setting for text in texts for setting in _expand(text)]
    if settings and with_baseline and "threshold" not in map(policy_of, settings):
        return _expand(THRESHOLD_CURVE) + settings
    return settings


def _expand(text: str) -> list[Setting]:
    """`asrd:probe=0,1,window=2,3` gives all four combinations."""
    name, _, options = text.partition(":")
    values, key = {"decoding": [name.strip()]}, None
    for part in filter(str.strip, options.split(",")):
        if "=" in part:
            key, _, part = part.partition("=")
            values[key := key.strip()] = []  # an option that is named again is overridden
        elif key is None:
            raise ValueError(f"In {text!r}, write {part!r} as name=value.")
        values[key].append(part.strip())
    return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]


def canonical(setting: Setting) -> dict[str, str]:
    """Equal for two spellings of one setting, such as a flag's "0.50" and a preset's 0.5."""

    def spelled(value: Any) -> str:
        with suppress(ValueError):
            return f"{float(str(value)):.12g}"
        return str(value).strip().lower()

    return {key.strip().lower(): spelled(value) for key, value in setting.items()}


def policy_of(setting: Setting) -> str:
    return canonical(setting).get("decoding", "default")


def label_of(setting: Setting) -> str:
    options = ",".join(f"{key}={value}" for key, value in setting.items() if key != "decoding")
    return f"{setting.get('decoding', 'default')}:{options}".removesuffix(":")


def check_names(settings: Iterable[Setting]) -> None:
    """What can be refused without the model, and so before the engine's slow start."""
    from vllm_dllm.config import decoding
    from vllm_dllm.policies.registry import policy_class, policy_names

    shared = decoding.ENGINE_OPTIONS | decoding.CANVAS_OPTIONS | decoding.CONFIDENCE_OPTIONS
    shared |= decoding.SPEED_OPTIONS
    for options in map(canonical, settings):
        if (name := options.pop("decoding", None)) is None:
            continue
        if name not in policy_names():
            valid = ", ".join(policy_names())
            raise ValueError(f"Unknown decoding {name!r:.80}. Valid policies: {valid}.")
        declared = {**shared, **policy_class(name).options}
        decoding.parse_options(options, declared, f"decoding {name!r}")


def usable_policies(defaults: "DecodingDefaults") -> list[str]:
    from vllm_dllm.policies.registry import policy_names

    usable = []
    for name in policy_names():
        with suppress(ValueError):
            usable.append(defaults.resolve({"decoding": name})["decoding"])
    return usable


def checked_settings(given: Sequence[Setting], defaults: "DecodingDefaults") -> dict[str, Setting]:
    """By label. With none given, every policy that the model takes."""
    settings = given or [{"decoding": name} for name in usable_policies(defaults)]
    for setting in settings:
        defaults.resolve(setting)
    return {label_of(setting): setting for setting in settings}
