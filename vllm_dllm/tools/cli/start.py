"""The engine of `eval` and `tune`. Its slow imports wait until all quick checks have passed."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_dllm.checkpoints import ALL_NAMES
from vllm_dllm.frontend.settings import Setting, check_names
from vllm_dllm.tools.cli.answers import Generation
from vllm_dllm.tools.cli.engine_flags import decoding_config_in

if TYPE_CHECKING:
    from vllm_dllm.decoding.defaults import DecodingDefaults


def _check_model(model: str) -> None:
    could_be_remote = "://" in model or (model.count("/") == 1 and model[0] not in "./~")
    if not (model in ALL_NAMES or could_be_remote or Path(model).exists()):
        bundled = ", ".join(ALL_NAMES)
        raise ValueError(f"{model} is not a folder, a hub's owner/name, or one of {bundled}.")


def tokenizer_of(args: argparse.Namespace) -> Any:
    """The one that the engine would have, without its start."""
    _check_model(args.model)

    from vllm.plugins import load_general_plugins
    from vllm.tokenizers import get_tokenizer

    from vllm_dllm.tools.engine import engine_arguments, parse_engine_flags

    load_general_plugins()  # ours registers the families' configs and tokenizers
    given = engine_arguments(args.model, parse_engine_flags(args.engine_flags))
    return get_tokenizer(
        given.get("tokenizer", given["model"]),
        revision=given.get("tokenizer_revision", given.get("revision")),
        trust_remote_code="tokenizer" in given and given.get("trust_remote_code", False),
    )


@contextmanager
def started_engine(
    args: argparse.Namespace, generation: Generation, settings: Sequence[Setting]
) -> Iterator[tuple[Any, "DecodingDefaults"]]:
    """Yields the `LLM` and its defaults, once it is known to take every setting."""
    _check_model(model := args.model)
    decoding_config_in(args.engine_flags)  # an unreadable file is refused here
    check_names(settings)

    from vllm_dllm.decoding.defaults import defaults_of
    from vllm_dllm.tools.engine import parse_engine_flags, running_engine

    for_adapter = generation.adapter.engine_args() if generation.adapter else {}
    with running_engine(model, **for_adapter | parse_engine_flags(args.engine_flags)) as llm:
        defaults = defaults_of(llm)
        for setting in settings:
            defaults.resolve(setting)
        yield llm, defaults
