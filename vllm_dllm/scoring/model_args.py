"""Find the decoding keys among the harness's `--model_args`."""

import argparse
import inspect
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from lm_eval.models.vllm_causallms import VLLM
from vllm import LLM, EngineArgs

from vllm_dllm.decoding.keys import CANVAS_OPTIONS, ENGINE_OPTIONS
from vllm_dllm.frontend.flags import with_decoding
from vllm_dllm.frontend.settings import (
    Setting,
    check_names,
    declared_options,
    parse_setting,
    policy_of,
)


class BadModelArgs(ValueError):
    """The user's mistake, which needs no traceback."""


def with_setting(given: Mapping[str, Any], own: Collection[str]) -> dict[str, Any]:
    """The harness's and vLLM's arguments, with all others as the engine's decoding keys.

    `own` names the arguments of scoring that the user gave.
    """
    known = {field.name for field in fields(EngineArgs)} | {"device", "swap_space"}
    known.update(*(inspect.signature(owner.__init__).parameters for owner in (VLLM, LLM)))
    arguments = {key: value for key, value in given.items() if key in known}
    # The harness reads `cache=none` as None.
    keys = {k: "none" if v is None else v for k, v in given.items() if k not in known}
    if not keys:
        return arguments
    try:
        setting = _setting(keys, {*arguments, *own})
        config = with_decoding(arguments.get("additional_config", {}), setting)
    except (ValueError, argparse.ArgumentTypeError) as error:
        raise BadModelArgs(f"--model_args: {error}") from None
    return arguments | {"additional_config": config}


def _setting(keys: dict[str, Any], other_arguments: set[str]) -> Setting:
    """The harness splits `decoding=asrd:window=3,probe=0.1` at its comma, so this joins it."""
    setting = parse_setting(str(keys.pop("decoding"))) if "decoding" in keys else {}
    if "decoding" not in setting:
        if unknown := keys.keys() - {*ENGINE_OPTIONS, *CANVAS_OPTIONS}:
            raise ValueError(
                f"Neither the harness nor vLLM takes {min(unknown)!r}. If it is a policy's option, "
                "name the policy too, with decoding=POLICY."
            )
        return setting | keys
    policy = policy_of(setting)
    if clashes := other_arguments & declared_options(policy).keys() - setting.keys():
        name = min(clashes)
        raise ValueError(
            f"{name} is both an argument of the model and an option of {policy}. Write the "
            f"option as decoding={policy}:{name}=VALUE. A further {name}= is then the model's."
        )
    check_names([setting | keys])
    return setting | keys
