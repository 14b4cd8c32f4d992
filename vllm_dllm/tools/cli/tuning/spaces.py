"""The values that `vllm-dllm tune` may try for each option."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.decoding.keys import CANVAS_OPTIONS, WHOLE, parse_options
from vllm_dllm.frontend.settings import Setting, declared_options, listed_values, policy_of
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
_REFRESH_BELOW = [0.0, 0.7, 0.9, 0.95]
# The options that trade accuracy for speed, in the ranges where they matter.
_BUILT_IN: dict[str, dict[str, Values]] = {
    "fixed": {"tokens_per_step": Range(1, 8, 2)},
    "threshold": {"threshold": _THRESHOLD},
    "asrd": {
        "threshold": Range(0.1, 0.99, 0.8),
        "window": Range(2, 4, 2),
        "guidance": Range(0.0, 0.5, 0.1),
        "probe": Range(0.0, 1.0, 0.2),
        "verify_from": ["token", "mask"],
        "streak_from": ["commit", "mask"],
        "final_check": [False, True],
    },
    "dico": {
        "seeds": Range(1, 10, 4),
        "seed_threshold": Range(0.05, 0.99, 0.3),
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
}


def space_of(text: str) -> Space:
    """Of text such as `asrd:threshold=0.5..0.9,window=2,4`. Other options keep their ranges."""
    given = {name.lower(): values for name, values in listed_values(text).items()}
    policy, *others = given.pop("decoding")
    if others:
        raise ValueError(f"{text!r} names several policies. Repeat --policy for each.")
    declared = declared_options(policy := policy_of({"decoding": policy}))
    own = policy_class(policy).options
    options = _BUILT_IN.get(policy) or {name: _usual(option) for name, option in own.items()}
    chosen = {name: _given(name, values, declared, policy) for name, values in given.items()}
    return Space(policy, options | chosen)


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
