"""The values that `vllm-dllm tune` may try for each option."""

from collections.abc import Callable, Mapping
from itertools import product
from typing import Any, NamedTuple

from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.decoding.keys import CANVAS_OPTIONS, WHOLE, parse_options
from vllm_dllm.frontend.settings import (
    Setting,
    declared_options,
    given_values,
    listed_values,
    policy_of,
)
from vllm_dllm.policies.options import Choice, Flag, Integer, Number, Option
from vllm_dllm.policies.registry import policy_class


class Range(NamedTuple):
    low: float  # an int, if the option is an integer
    high: float
    first: float  # the value that is tried first


Values = Range | list[Any]  # a list's first item is tried first


class Space(NamedTuple):
    policy: str
    options: dict[str, Values]

    @property
    def first(self) -> Setting:
        values = {k: v.first if isinstance(v, Range) else v[0] for k, v in self.options.items()}
        return {"decoding": self.policy, **values}

    @property
    def label(self) -> str:
        """As `--policy` takes it."""
        return f"{self.policy}:{spelled(self.options)}".removesuffix(":")


def spelled(options: Mapping[str, Values]) -> str:
    def text_of(values: Values) -> str:
        if isinstance(values, Range):
            return f"{values.low:g}..{values.high:g}"
        return ",".join(str(value).lower() for value in values)

    return ",".join(f"{name}={text_of(values)}" for name, values in options.items())


_THRESHOLD = Range(0.1, 0.99, 0.9)
_FACTOR = Range(0.2, 2.0, 1.0)
_REFRESH_BELOW = [0.0, 0.7, 0.9, 0.95]
# The options that trade accuracy for speed, in the ranges where they matter.
_BUILT_IN: dict[str, dict[str, Values]] = {
    "fixed": {"tokens_per_step": Range(1, 8, 2)},
    "threshold": {"threshold": _THRESHOLD, "factor": _FACTOR},
    "asrd": {
        "threshold": Range(0.1, 0.99, 0.8),
        "factor": _FACTOR,
        "window": Range(2, 4, 2),
        "guidance": Range(0.0, 0.5, 0.1),
        "probe": Range(0.0, 1.0, 0.2),
        "verify_from": ["token", "mask"],
        "streak_from": ["commit", "mask"],
        "final_check": [False, True],
    },
    "dico": {
        "seeds": Range(1, 10, 4),
        "seed_threshold": Range(0.01, 0.99, 0.3),
        "trajectory": ["exponential", "none", "linear"],
        "density": Range(0.1, 0.95, 0.6),
        "sure_threshold": Range(0.7, 1.0, 0.98),
        "logit_margin": Range(1.0, 6.0, 3.0),
    },
    "s2d2": {
        "threshold": _THRESHOLD,
        "router": ["score", "min_span", "always"],
        "min_span": Range(2, 16, 4),
        "score": ["dynamic", "static"],
        "cost": Range(0.0, 4.0, 1.0),
    },
    "renoise": {
        "entropy_bound": Range(0.02, 2.0, 0.1),
        "confidence_threshold": Range(0.001, 0.2, 0.005),
        "max_denoising_steps": Range(8, 48, 48),
    },
}


def _verifies(setting: Setting) -> bool:
    return bool(setting.get("verify", True) and setting.get("max_remasks", 1))


def _by_factor(setting: Setting) -> bool:
    return setting.get("unmask_rule") == "factor"


_Test = Callable[[Setting], bool]
_PICKING: dict[str, _Test] = {"factor": _by_factor, "threshold": lambda s: not _by_factor(s)}
# The options that only some of a policy's rules read, and when.
_IS_READ: dict[str, dict[str, _Test]] = {
    "threshold": _PICKING,
    "asrd": {
        **_PICKING,
        "guidance": lambda s: s.get("anchors") != 0,
        "probe": lambda s: (
            _verifies(s) and s.get("anchors") != 0 and s.get("verify_from") != "mask"
        ),
        "verify_from": _verifies,
        "final_check": _verifies,
    },
    "dico": {"logit_margin": lambda s: s.get("use_margin", True)},
    "s2d2": {
        "min_span": lambda s: s["router"] == "min_span",
        "score": lambda s: s["router"] not in ("min_span", "always"),
        "cost": lambda s: s["router"] not in ("min_span", "always"),
    },
}


def unread(setting: Setting) -> list[str]:
    """The options that can have no effect beside the setting's others."""
    tests = _IS_READ.get(setting["decoding"], {})
    return [name for name in setting if name in tests and not tests[name](setting)]


def space_of(text: str) -> Space:
    """Of text such as `asrd:threshold=0.5..0.9,window=2,4`. Other options keep their ranges.

    A preset's choices define its rule, and are held. Its numbers are where the search starts.
    """
    given = {name.lower(): values for name, values in listed_values(text).items()}
    typed = {name.lower() for name in given_values(text)}
    policy, *others = given.pop("decoding")
    if others:
        raise ValueError(f"{text!r} names several policies. Repeat --policy for each.")
    declared = declared_options(policy := policy_of({"decoding": policy}))
    own = policy_class(policy).options
    options = dict(_BUILT_IN.get(policy) or {name: _usual(option) for name, option in own.items()})
    for name, values in given.items():
        usual, options[name] = options.get(name), _given(name, values, declared, policy)
        if name not in typed and isinstance(usual, Range):
            options[name] = usual._replace(first=values[0])
    idle = _never_read(Space(policy, options))
    if wasted := [name for name in idle & typed if not is_held(options[name])]:
        raise ValueError(f"In {text!r}, the other options leave {min(wasted)} with no effect.")
    return Space(policy, {k: values for k, values in options.items() if k not in idle - typed})


def is_held(values: Values) -> bool:
    return not isinstance(values, Range) and len(values) == 1


def _never_read(space: Space) -> set[str]:
    if space.policy not in _IS_READ:
        return set()
    ends = [
        values[:2] if isinstance(values, Range) else values for values in space.options.values()
    ]
    corners = (dict(zip(space.options, chosen, strict=True)) for chosen in product(*ends))
    return set.intersection(*(set(unread(space.first | corner)) for corner in corners))


def _usual(option: Option) -> Values:
    """All that an outside policy declares. Where it sets no bound, the default suggests one."""
    if isinstance(option, Number | Integer):
        kind, widest = float if isinstance(option, Number) else int, type(option)(0)
        low, high, reach = option.low, option.high, 3 * abs(option.default) or 1
        if low <= Number(0).low:
            low = -reach
        if high >= widest.high:
            high = option.default + reach
        return Range(kind(low), kind(high), kind(option.default))
    if isinstance(option, Flag):
        return [option.default, not option.default]
    return list(option.names) if isinstance(option, Choice) else [option.default]


def _given(name: str, texts: list[Any], declared: Mapping[str, Option], policy: str) -> Values:
    def parsed(text: Any) -> Any:
        return parse_options({name: text}, declared, f"decoding {policy!r}")[name]

    if len(texts) > 1 or ".." not in str(texts[0]):
        return list(dict.fromkeys(map(parsed, texts)))
    low, high = map(parsed, texts[0].split("..", 1))
    if not {type(low), type(high)} <= {int, float} or low > high:
        raise ValueError(f"A range of {name} must be two numbers, as LOW..HIGH, not {texts[0]!r}.")
    default = declared[name].default
    return Range(low, high, low if isinstance(default, str) else min(max(default, low), high))


def modes_of(defaults: DecodingDefaults, max_tokens: int) -> dict[str, list[Any]]:
    """The caches, their refreshes and the block lengths to try, with the model's own first.

    A block-causal model has one of each. What the engine's flags set is not searched.
    """
    if not defaults.model.bidirectional:
        return {}
    usual, cache = defaults.resolve({}, max_tokens), CANVAS_OPTIONS["cache"]
    assert isinstance(cache, Choice)
    length = usual["block_length"]
    near = [other for other in (length // 2, 2 * length) if 0 < other < max_tokens]
    modes = {
        "cache": list(dict.fromkeys([usual["cache"], *cache.names])),
        "refresh_below": list(dict.fromkeys([usual["refresh_below"], *_REFRESH_BELOW])),
        "block_length": [length, *near, *[WHOLE] * (length < max_tokens)],
    }
    return {name: values for name, values in modes.items() if name not in defaults.server}
