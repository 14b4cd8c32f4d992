"""A setting is the flat keys of one way to decode, such as `asrd:window=3`.

The text of a setting can name a Python file to run, so it is only for the command line.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_dllm.decoding.presets import bundled_presets, read_preset
from vllm_dllm.frontend.flags import read_decoding_config

if TYPE_CHECKING:  # the policies import torch, which takes seconds
    from vllm_dllm.decoding.defaults import DecodingDefaults
    from vllm_dllm.policies.options import Option

Setting = dict[str, Any]
BASELINE: Setting = {"decoding": "fixed", "tokens_per_step": 1}
THRESHOLD_CURVE = "threshold:threshold=0.1,0.2,0.3,0.4,0.5,0.6,0.7,0.8,0.9,0.95,0.99"


def parse_setting(text: str) -> Setting:
    setting, *others = expand(text)
    if others:
        raise ValueError(f"{text!r} gives an option several values, which is for --sweep.")
    return setting


def parse_sweeps(texts: Sequence[str], with_baseline: bool) -> list[Setting]:
    """The curve of `threshold` comes first, unless one of them sweeps that policy itself."""
    texts = [THRESHOLD_CURVE if text.strip().lower() == "threshold" else text for text in texts]
    settings = [setting for text in texts for setting in expand(text)]
    if settings and with_baseline and "threshold" not in map(policy_of, settings):
        return expand(THRESHOLD_CURVE) + settings
    return settings


def expand(text: str) -> list[Setting]:
    """`asrd:probe=0,1,window=2,3` gives all four combinations. A preset gives one."""
    if text.lstrip().startswith("{") or text.lower().endswith(".json"):
        return [read_decoding_config(text)]
    values = listed_values(text)
    return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]


def listed_values(text: str) -> dict[str, list[Any]]:
    """A bundled preset's name can stand in the policy's place. The options override its own."""
    name, _ = _name_and_options(text)
    keys = read_preset(name) if name.lower() in bundled_presets() else {"decoding": name}
    return {key: [value] for key, value in keys.items()} | given_values(text)


def _name_and_options(text: str) -> tuple[str, str]:
    name, _, options = map(str.strip, text.partition(":"))
    if not name.endswith(".py"):
        return name, options
    class_name, _, options = map(str.strip, options.partition(":"))
    if not class_name.isidentifier():
        raise ValueError(f"In {text!r}, name the policy's class, as {name}:Class:option=value.")
    from vllm_dllm.policies.registry import add_policy_file

    return add_policy_file(Path(name), class_name), options


def given_values(text: str) -> dict[str, list[Any]]:
    """Those that the text spells out."""
    values: dict[str, list[Any]] = {}
    key = None
    for part in filter(str.strip, _name_and_options(text)[1].split(",")):
        if "=" in part:
            key, _, part = part.partition("=")
            values[key := key.strip()] = []  # an option that is named again is overridden
        elif key is None:
            raise ValueError(f"In {text!r}, write {part!r} as name=value.")
        values[key].append(part.strip())
    return values


def canonical(setting: Setting) -> dict[str, str]:
    """Equal for two spellings of one setting, such as a flag's "0.50" and a preset's 0.5."""

    def spelled(value: Any) -> str:
        with suppress(ValueError):
            return f"{float(str(value)):.12g}"
        return str(value).strip().lower()

    return {key.strip().lower(): spelled(value) for key, value in setting.items()}


def policy_of(setting: Setting) -> str:
    return canonical(setting).get("decoding", "default")


@cache
def _bundled() -> dict[str, dict[str, str]]:
    return {name: canonical(read_preset(name)) for name in bundled_presets()}


def shortened(setting: Setting) -> Setting:
    """A bundled preset's name replaces its keys, if at most the threshold differs."""
    own = canonical(setting)
    for name, preset in _bundled().items():
        same = {key for key in preset if own.get(key) == preset[key]}
        if preset.keys() <= own.keys() and preset.keys() - same <= {"threshold"}:
            rest = {k: v for k, v in setting.items() if k.strip().lower() not in same}
            return {"decoding": name, **rest}
    return setting


def label_of(setting: Setting) -> str:
    setting = shortened(setting)
    options = ",".join(f"{key}={value}" for key, value in setting.items() if key != "decoding")
    return f"{setting.get('decoding', 'default')}:{options}".removesuffix(":")


def mode_of(options: Mapping[str, Any]) -> str:
    """Of resolved options. It can change a result as much as the policy does."""
    cache = options.get("cache", "exact")
    if cache != "none" and options.get("refresh_below"):
        cache += f" refreshed below {options['refresh_below']:g}"
    return f"blocks of {options['block_length']}, cache {cache}"


def declared_options(policy: str) -> dict[str, "Option"]:
    """The policy's own, and those of the engine on any model."""
    from vllm_dllm.decoding import defaults as decoding
    from vllm_dllm.policies.registry import policy_class, policy_names

    if policy not in policy_names():
        raise ValueError(
            f"Unknown decoding {policy!r:.80}. Valid policies: {', '.join(policy_names())}. "
            f"Bundled presets: {', '.join(bundled_presets())}."
        )
    shared = decoding.ENGINE_OPTIONS | decoding.CANVAS_OPTIONS | decoding.CONFIDENCE_OPTIONS
    return {**shared, **policy_class(policy).options}


def check_names(settings: Iterable[Setting]) -> None:
    """What can be refused without the model, and so before the engine's slow start."""
    from vllm_dllm.decoding.keys import parse_options

    for options in map(canonical, settings):
        if (name := options.pop("decoding", None)) is not None:
            parse_options(options, declared_options(name), f"decoding {name!r}")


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
