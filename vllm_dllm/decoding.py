"""Resolve the flat keys of the family, the server and a request into one checked setting."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_dllm.policies.options import Choice, Flag, Integer, Option
from vllm_dllm.policies.registry import policy_class, policy_names
from vllm_dllm.scheduler.windows import Layout
from vllm_dllm.traits import ModelTraits

MAX_BLOCK_LENGTH = 1024

# These belong to the engine, so a request inherits them whichever policy it names.
ENGINE_OPTIONS: dict[str, Option] = {
    "block_length": Integer(32, 1, MAX_BLOCK_LENGTH),
    "sub_block": Integer(MAX_BLOCK_LENGTH, 1, MAX_BLOCK_LENGTH),
    "report": Flag(False),
}
CANVAS_OPTIONS: dict[str, Option] = {
    "cache": Choice("dual", "prefix", "none"),
    "canvas": Integer(512, 1),
}
CONFIDENCE_OPTIONS: dict[str, Option] = {"confidence_from": Choice("raw", "sampling")}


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

    def resolve(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Return a value for every option, or raise a ValueError that names the valid ones."""
        server, request = _normalise(self.server), _normalise(request)
        server_name = _policy_name(server.pop("decoding", self.family["decoding"]))
        name = _policy_name(request.pop("decoding", server_name))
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

        self._check_blocks(values, inherited, request)
        policy.check(values)
        return values

    def _check_blocks(
        self, values: dict[str, Any], inherited: Mapping[str, Any], request: Mapping[str, Any]
    ) -> None:
        length = values["block_length"]
        served = ENGINE_OPTIONS["block_length"].parse(inherited.get("block_length"))
        if not self.model.bidirectional and length != served:
            raise ValueError(
                f"block_length must be {served}: a block-causal model's cache depends on it, "
                "so it is set for the whole server, with --decoding-config."
            )
        if length % values["sub_block"] and "sub_block" not in {
            **request,
            **_normalise(self.server),
        }:
            values["sub_block"] = length
        if length % values["sub_block"]:
            raise ValueError(f"sub_block must divide block_length, which is {length}.")

    def layout(
        self, values: Mapping[str, Any], prompt_length: int, max_tokens: int, context: int
    ) -> Layout:
        passes = policy_class(values["decoding"])(self.model).passes(values)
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


def _normalise(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in keys.items()}


def _policy_name(value: Any) -> str:
    names = policy_names()
    name = Choice(*names).parse(value)
    if name is None:
        raise ValueError(f"Unknown decoding {value!r:.80}. Valid policies: {', '.join(names)}.")
    return name
