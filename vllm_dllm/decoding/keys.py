"""The keys that belong to the engine and to the operator. Each policy declares its own."""

from collections.abc import Mapping
from typing import Any, ClassVar, cast

from vllm_dllm.decoding.api_keys import API_KEYS, digests_of, shown
from vllm_dllm.policies.options import Choice, Flag, Integer, Number, Option
from vllm_dllm.policies.registry import loadable_policies, policy_class, policy_names
from vllm_dllm.scheduler.limits import MAX_GUESSES

MAX_BLOCK_LENGTH = 1024
UNLIMITED_ROWS = 10**15
WHOLE = "whole"


class _IntegerOrWord(Integer):
    word: ClassVar[str]

    def parse(self, value: Any) -> Any:
        return Choice(self.word).parse(value) or super().parse(value)

    def describe(self) -> str:
        return f"{super().describe()}, or {self.word}"


class _BlockLength(_IntegerOrWord):
    word = WHOLE


class _Lookahead(_IntegerOrWord):
    word = "auto"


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


class _ApplicationKeys(Option):
    default = ()

    def parse(self, value: Any) -> Any:
        listed = value.split(",") if isinstance(value, str) else value
        if not isinstance(listed, list | tuple) or not all(isinstance(n, str) for n in listed):
            return None
        names = tuple(name.strip().lower() for name in listed)
        return None if {*decoding_keys(), *OPERATOR_OPTIONS}.intersection(names) else names

    def describe(self) -> str:
        return "a list of names that no decoding option has"


class _ApiKeys(Option):
    default = ()

    def parse(self, value: Any) -> Any:
        return digests_of(value)

    def describe(self) -> str:
        return "a list of keys"


class _Aliases(Option):
    default: Mapping[str, Any] = {}

    def parse(self, value: Any) -> Any:
        return value if isinstance(value, Mapping) else None

    def describe(self) -> str:
        return 'an object like {"careful": {"decoding": "fixed"}}'


# These belong to the engine, so a request inherits them whichever policy it names.
ENGINE_OPTIONS: dict[str, Option] = {
    "block_length": Integer(32, 1, MAX_BLOCK_LENGTH),
    "sub_block": Integer(MAX_BLOCK_LENGTH, 1, MAX_BLOCK_LENGTH),
    "report": Flag(False),
    "lookahead": _Lookahead(cast(int, "auto"), 0, MAX_GUESSES),
    "prompt_drafts": Flag(True),
}
PLAIN_PASSES = {"lookahead": 0, "prompt_drafts": False}
"""The speed options turned off, so that passes can be compared with a paper's count."""
CANVAS_OPTIONS: dict[str, Option] = {
    "block_length": _BlockLength(32, 1, MAX_BLOCK_LENGTH),
    "cache": Choice("none", "prefix", "dual"),
    "refresh_below": Number(0.0, 0, 1),
    "canvas": Integer(512, 1),
}
CONFIDENCE_OPTIONS: dict[str, Option] = {"confidence_from": Choice("raw", "sampling")}
# Only whoever starts the engine sets these.
OPERATOR_OPTIONS: dict[str, Option] = {
    "policies": _PolicyNames(),
    "max_steps": Integer(10**9, 1, 10**9),
    "max_rows": Integer(UNLIMITED_ROWS, 1, UNLIMITED_ROWS),
    "clamp_max_tokens": Flag(False),
    "max_grammar_seconds": Number(20, 0.01, 3600),
    "max_body_bytes": Integer(8 << 20, 1024, 1 << 40),
    "application_keys": _ApplicationKeys(),
    "aliases": _Aliases(),
    API_KEYS: _ApiKeys(),
    "trace": Flag(False),
}
WHOLE_SERVER_KEYS = {"aliases", "max_body_bytes", "trace"}
_REQUEST_KEYS = {"decoding", "suffix", "prediction", "blanks", "live"}
_REQUEST_KEYS |= {*ENGINE_OPTIONS, *CANVAS_OPTIONS, *CONFIDENCE_OPTIONS}
RESERVED_NAMES = frozenset({"family", "version", *_REQUEST_KEYS, *OPERATOR_OPTIONS})


def check_option_names(policy: str) -> None:
    """All keys are flat, so one name cannot serve both the engine and a policy."""
    if taken := sorted(RESERVED_NAMES.intersection(policy_class(policy).options)):
        raise ValueError(
            f"The policy {policy} has an option named {taken[0]}, and the engine reserves that "
            "name. Rename the option."
        )


def decoding_keys() -> set[str]:
    """Every key that a request can send, under one policy or another."""
    return _REQUEST_KEYS.union(*(policy.options for policy in loadable_policies().values()))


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
            raise ValueError(f"{key} must be {declared[key].describe()}, not {shown(value)}.")
    return parsed
