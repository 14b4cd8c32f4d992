"""Resolve the flat keys of the family, the server and a request into one checked setting."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.policies.base import Policy
from vllm_dllm.policies.options import Choice, Flag, Integer, Option
from vllm_dllm.policies.registry import policy_class, policy_names
from vllm_dllm.scheduler.windows import Layout

MAX_BLOCK_LENGTH = 1024
WHOLE = "whole"


class _BlockLength(Integer):
    def parse(self, value: Any) -> Any:
        return Choice(WHOLE).parse(value) or super().parse(value)

    def describe(self) -> str:
        return f"{super().describe()}, or {WHOLE}"


class _PolicyNames(Option):
    default = None

    def parse(self, value: Any) -> Any:
        listed = value.split(",") if isinstance(value, str) else value
        if not isinstance(listed, list | tuple):
            return None
        names = [Choice(*policy_names()).parse(name) for name in listed]
        return names if names and all(names) else None

    def describe(self) -> str:
        return f"a list of policies among {', '.join(policy_names())}"


# These belong to the engine, so a request inherits them whichever policy it names.
ENGINE_OPTIONS: dict[str, Option] = {
    "block_length": Integer(32, 1, MAX_BLOCK_LENGTH),
    "sub_block": Integer(MAX_BLOCK_LENGTH, 1, MAX_BLOCK_LENGTH),
    "report": Flag(False),
}
CANVAS_OPTIONS: dict[str, Option] = {
    "block_length": _BlockLength(32, 1, MAX_BLOCK_LENGTH),
    "cache": Choice("dual", "prefix", "none"),
    "canvas": Integer(512, 1),
}
CONFIDENCE_OPTIONS: dict[str, Option] = {"confidence_from": Choice("raw", "sampling")}
# Only whoever starts the engine sets these.
OPERATOR_OPTIONS: dict[str, Option] = {
    "policies": _PolicyNames(),
    "max_steps": Integer(10**9, 1, 10**9),
    "trace": Flag(False),
}


def parse_options(
    given: Mapping[str, Any], declared: Mapping[str, Option], owner: str
) -> dict[str, Any]:
    parsed = {}
    for key, value in given.items():
        if key not in declared:
            raise ValueError(
                f"Unknown option {key!r:.80} for {owner}. "
                f"Valid options: {', '.join(sorted(declared))}."
            )
        parsed[key] = declared[key].parse(value)
        if parsed[key] is None:
            raise ValueError(f"{key} must be {declared[key].describe()}, not {value!r:.80}.")
    return parsed


@dataclass(frozen=True)
class DecodingDefaults:
    """A model with its defaults: all that is needed to resolve a request's keys."""

    model: ModelTraits
    family: Mapping[str, Any]
    """`decoding`, engine options, and under each policy's name that policy's options."""
    server: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def operator(self) -> dict[str, Any]:
        given = {k: v for k, v in _normalise(self.server).items() if k in OPERATOR_OPTIONS}
        values = {key: option.default for key, option in OPERATOR_OPTIONS.items()}
        return values | parse_options(given, OPERATOR_OPTIONS, "the server")

    def resolve(self, request: Mapping[str, Any], max_tokens: int | None = None) -> dict[str, Any]:
        """Return a value for every option, or raise a ValueError that names the valid ones."""
        server = {k: v for k, v in _normalise(self.server).items() if k not in OPERATOR_OPTIONS}
        request = _normalise(request)
        server_name = self._policy_name(server.pop("decoding", self._default_policy))
        name = self._policy_name(request.pop("decoding", server_name))
        policy = policy_class(name)(self.model)

        engine = ENGINE_OPTIONS | (CANVAS_OPTIONS if self.model.bidirectional else {})
        if misplaced := (server.keys() | request.keys()) & CANVAS_OPTIONS.keys() - engine.keys():
            raise ValueError(
                f"{min(misplaced)} applies to bidirectional models only. This model is "
                "block-causal: it has no canvas past its block, and its cache is exact."
            )
        declared = {**engine, **CONFIDENCE_OPTIONS, **policy.options}
        inherited = {key: value for key, value in self.family.items() if key in engine}
        inherited |= self.family.get(name, {})
        inherited |= {k: v for k, v in server.items() if name == server_name or k in engine}
        given = parse_options(inherited | request, declared, f"decoding {name!r}")
        values = {key: option.default for key, option in declared.items()}
        values |= {**policy.defaults(given), **given, "decoding": name}

        if values["block_length"] == WHOLE:
            longest = min(values["canvas"], MAX_BLOCK_LENGTH)
            values["block_length"] = min(max_tokens or longest, longest)
        self._check_blocks(values, inherited, "sub_block" in server | request)
        policy.check(values)
        return values

    @property
    def _default_policy(self) -> str:
        offered = self.operator["policies"] or policy_names()
        return self.family["decoding"] if self.family["decoding"] in offered else offered[0]

    def _policy_name(self, value: Any) -> str:
        offered = self.operator["policies"] or policy_names()
        name = Choice(*offered).parse(value)
        if name is None:
            raise ValueError(
                f"Unknown decoding {value!r:.80}. Valid policies: {', '.join(offered)}."
            )
        return name

    def _check_blocks(
        self, values: dict[str, Any], inherited: Mapping[str, Any], sub_block_given: bool
    ) -> None:
        length = values["block_length"]
        served = ENGINE_OPTIONS["block_length"].parse(inherited.get("block_length"))
        if not self.model.bidirectional and length != served:
            raise ValueError(
                f"block_length must be {served}: a block-causal model's cache depends on it, "
                "so it is set for the whole server, with --decoding-config."
            )
        if length % values["sub_block"]:
            if sub_block_given:
                raise ValueError(f"sub_block must divide block_length, which is {length}.")
            values["sub_block"] = length

    def policy(self, values: Mapping[str, Any]) -> Policy:
        return policy_class(values["decoding"])(self.model)

    def layout(
        self, values: Mapping[str, Any], prompt_length: int, max_tokens: int, context: int
    ) -> Layout:
        passes = self.policy(values).passes(values)
        return Layout(
            prompt_length,
            max_tokens,
            context,
            block=values["block_length"],
            sub_block=values["sub_block"],
            shifted=self.model.shifted,
            cache=values.get("cache"),
            canvas=values.get("canvas", 0),
            verifies=passes.verifies,
            causal_cache=passes.causal_cache,
            causal_draft=passes.causal_draft,
        )

    def most_steps(self, values: Mapping[str, Any], layout: Layout) -> int:
        """The most denoising steps that a request can take, whatever the model predicts."""
        size = layout.sub_block
        first = layout.floor(layout.prompt_length, size)
        blocks = len(range(first, layout.prompt_length + layout.max_tokens, size))
        return blocks * self.policy(values).max_steps(values, size)


def _normalise(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in keys.items()}
