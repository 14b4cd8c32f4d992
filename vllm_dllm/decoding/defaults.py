"""Resolve the flat keys of the family, the server, an alias and a request into one setting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.decoding.keys import (
    CANVAS_OPTIONS,
    CONFIDENCE_OPTIONS,
    ENGINE_OPTIONS,
    MAX_BLOCK_LENGTH,
    OPERATOR_OPTIONS,
    PLAIN_PASSES,
    WHOLE,
    WHOLE_SERVER_KEYS,
    check_option_names,
    parse_options,
)
from vllm_dllm.decoding.presets import normalise
from vllm_dllm.policies.base import Policy
from vllm_dllm.policies.options import Choice
from vllm_dllm.policies.registry import policy_class, policy_names
from vllm_dllm.scheduler.bounds import Bounds
from vllm_dllm.scheduler.geometry import floor
from vllm_dllm.scheduler.layout import Layout
from vllm_dllm.scheduler.limits import AUTO
from vllm_dllm.scheduler.params import DecodingParams


@dataclass(frozen=True)
class DecodingDefaults:
    """A model with its defaults: all that is needed to resolve a request's keys."""

    model: ModelTraits
    family: Mapping[str, Any]
    """`decoding`, engine options, and under each policy's name that policy's options."""
    server: Mapping[str, Any] = field(default_factory=dict)

    alias: Mapping[str, Any] = field(default_factory=dict)
    """The keys of the alias that the request named, which override the server's."""

    @cached_property
    def operator(self) -> dict[str, Any]:
        """The value of every operator's option."""
        keys = normalise(self.server) | normalise(self.alias)
        given = {key: value for key, value in keys.items() if key in OPERATOR_OPTIONS}
        values = {key: option.default for key, option in OPERATOR_OPTIONS.items()}
        return values | parse_options(given, OPERATOR_OPTIONS, "the server")

    @cached_property
    def aliases(self) -> dict[str, "DecodingDefaults"]:
        """The defaults under each alias. A bad one raises a ValueError that names it."""
        found = {}
        for name, keys in self.operator["aliases"].items():
            try:
                if not isinstance(name, str) or not name.strip() or not name.isprintable():
                    raise ValueError("its name must be printable text.")
                if misplaced := normalise(keys).keys() & WHOLE_SERVER_KEYS:
                    raise ValueError(f"{min(misplaced)} can be set only for the whole server.")
                found[name] = replace(self, alias=keys)
                found[name].resolve({})
            except ValueError as error:
                raise ValueError(f"Alias {name!r}: {error}") from None
        return found

    def under(self, alias: str) -> "DecodingDefaults":
        """The defaults under `alias`, or the server's own if it is ""."""
        return self.aliases[alias] if alias else self

    @cached_property
    def _layers(self) -> list[tuple[str, dict[str, Any]]]:
        """The server's options and then the alias's, each with the policy that they are for."""
        layers = replace(self, alias={})._layers if self.alias else []
        keys = normalise(self.alias or self.server)
        inherited = layers[-1][0] if layers else self.family["decoding"]
        default = inherited if inherited in self._offered else self._offered[0]
        name = self._policy_name(keys.pop("decoding", default))
        return [*layers, (name, {k: v for k, v in keys.items() if k not in OPERATOR_OPTIONS})]

    def resolve(self, request: Mapping[str, Any], max_tokens: int | None = None) -> dict[str, Any]:
        """Return a value for every option, or raise a ValueError that names the valid ones."""
        values = self.unchecked(request, max_tokens)
        self.policy(values).check(values)
        return values

    def unchecked(
        self, request: Mapping[str, Any], max_tokens: int | None = None
    ) -> dict[str, Any]:
        """The same, without asking the policy whether the values fit each other and the model."""
        request = normalise(request)
        name = self._policy_name(request.pop("decoding", self._layers[-1][0]))
        check_option_names(name)
        policy = policy_class(name)(self.model)

        engine = ENGINE_OPTIONS | (CANVAS_OPTIONS if self.model.bidirectional else {})
        stated = set(request).union(*(keys for _, keys in self._layers))
        if misplaced := stated & (CANVAS_OPTIONS.keys() - engine.keys()):
            raise ValueError(
                f"{min(misplaced)} applies to bidirectional models only. This model is "
                "block-causal: it has no canvas past its block, and its cache is exact."
            )
        declared = {**engine, **CONFIDENCE_OPTIONS, **policy.options}
        inherited = {key: value for key, value in self.family.items() if key in engine}
        inherited |= self.family.get(name, {})
        for owner, keys in self._layers:
            inherited |= {k: v for k, v in keys.items() if name == owner or k in engine}
        given = parse_options(inherited | request, declared, f"decoding {name!r}")
        values = {key: option.default for key, option in declared.items()}
        values |= {**policy.defaults(given), **given, "decoding": name}

        if values["block_length"] == WHOLE:
            longest = min(values["canvas"], MAX_BLOCK_LENGTH)
            values["block_length"] = min(max_tokens or longest, longest)
        self._check_blocks(values, "sub_block" in stated)
        if self.model.pattern.self_conditions:
            _check_conditioned(values, "sub_block" in stated, policy.passes(values).causal_output)
        return values

    @property
    def _offered(self) -> Sequence[str]:
        return self.operator["policies"] or policy_names()

    def _policy_name(self, value: Any) -> str:
        if name := Choice(*self._offered).parse(value):
            return cast(str, name)
        valid = f"Valid policies: {', '.join(self._offered)}."
        if name := Choice(*policy_names()).parse(value):
            raise ValueError(f"The operator does not allow the decoding {name!r} here. {valid}")
        raise ValueError(f"Unknown decoding {value!r:.80}. {valid}")

    def _check_blocks(self, values: dict[str, Any], sub_block_given: bool) -> None:
        length, (_, server) = values["block_length"], self._layers[0]
        served = ENGINE_OPTIONS["block_length"].parse({**self.family, **server}.get("block_length"))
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
        policy, pattern = self.policy(values), self.model.pattern
        passes, shadows = policy.passes(values), policy.shadow_rows(values)
        block, sub_block, drafts = values["block_length"], values["sub_block"], 0
        if left_to_right := pattern.is_causal_model and passes.causal_output:
            # It decodes one token at a time, and a sub-block only sets how many masks draft.
            block, sub_block, drafts = 1, 1, sub_block - 1
        return Layout(
            prompt_length,
            max_tokens,
            context,
            block,
            sub_block,
            pattern.shifts_tokens,
            pattern.shifts_masks,
            pattern.blocks_follow_prompt,
            pattern.causal_blocks,
            pattern.noisy_blocks,
            cache=values.get("cache"),
            refresh_below=values.get("refresh_below", 0.0),
            canvas=values.get("canvas", 0),
            verifies=passes.verifies,
            causal_cache=passes.causal_cache or pattern.is_causal_model,
            causal_draft=passes.causal_draft,
            shadows=shadows is not None,
            shadows_together=shadows == "together" and not pattern.shifts_masks,
            left_to_right=left_to_right,
            drafting_masks=drafts,
        )

    def params(
        self, values: Mapping[str, Any], layout: Layout, prediction: Sequence[int] = (), **rest: Any
    ) -> DecodingParams:
        is_causal, from_prompt = (
            self.policy(values).passes(values).causal_output,
            values["prompt_drafts"],
        )
        return DecodingParams(
            layout,
            values,
            lookahead=AUTO if values["lookahead"] == "auto" else values["lookahead"],
            prediction=prediction,
            takes_drafts=is_causal and bool(prediction or from_prompt or layout.drafting_masks),
            repeats_prompt=is_causal and from_prompt,
            **rest,
        )

    def with_plain_passes(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """`request`, with lookahead off unless it or the server's keys say otherwise."""
        taken = set(normalise(request)).union(*(keys for _, keys in self._layers))
        return {**request, **{key: off for key, off in PLAIN_PASSES.items() if key not in taken}}

    def most_steps(
        self, values: Mapping[str, Any], layout: Layout, constrained: bool = False
    ) -> int:
        """The most denoising steps that a request can take, whatever the model predicts."""
        return sum(self._steps_by_sub_block(values, layout, constrained))

    def _steps_by_sub_block(
        self, values: Mapping[str, Any], layout: Layout, constrained: bool
    ) -> list[int]:
        first, policy = floor(layout, layout.prompt_length, layout.sub_block), self.policy(values)
        before_last, last = divmod(layout.decoded_end - first - 1, layout.sub_block)
        # Under repair each token takes at most one step, and one verification.
        per_token = constrained * (2 if layout.verifies else 1)

        def most(length: int) -> int:
            return max(policy.max_steps(values, length), per_token * length)

        steps = [most(layout.sub_block)] * before_last + [most(last + 1)]
        # The sub-block in which the constraint first refuses a token is decoded again.
        steps[-1] += per_token * (layout.sub_block if before_last else last + 1)
        return steps

    def most_rows(
        self, values: Mapping[str, Any], layout: Layout, constrained: bool = False
    ) -> int:
        """The most rows of all its passes. A cache rebuilt after preemption is not counted."""
        return Bounds(layout).most_rows(self._steps_by_sub_block(values, layout, constrained))


def _check_conditioned(values: dict[str, Any], sub_block_given: bool, only_drafts: bool) -> None:
    """On such a model, each step needs the last step's prediction for the whole block."""
    if values["lookahead"] not in (0, "auto"):
        raise ValueError(
            "lookahead must be 0 or auto: this model's input holds its last prediction, so no step "
            "can be guessed."
        )
    values["lookahead"] = 0
    if values["sub_block"] != values["block_length"] and not only_drafts:
        if sub_block_given:
            raise ValueError(
                "sub_block must equal block_length, since this model denoises a block as a whole. "
                "Only exact s2d2 takes another, as its count of drafts."
            )
        values["sub_block"] = values["block_length"]


def model_defaults(model_config: Any) -> DecodingDefaults | None:
    """What start-up left on vLLM's `ModelConfig`. None unless the model is one of ours."""
    return getattr(model_config, "decoding_defaults", None)


def decoding_defaults(vllm_config: Any) -> DecodingDefaults | None:
    return model_defaults(vllm_config.model_config)


def defaults_of(llm: Any) -> DecodingDefaults:
    config = llm.llm_engine.vllm_config
    if (defaults := decoding_defaults(config)) is None:
        raise ValueError(f"{config.model_config.model} is not a diffusion model that we know.")
    return defaults
