"""Tell which family a checkpoint is of: by its config and tokenizer first, and by its name last."""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

from vllm_dllm.model_executor.formats.families import FAMILIES, MODEL_CLASSES, Family

_BLOCK_IN_NAME = r"[-_]b(\d+)(?![a-z\d])"
# The folders that a trainer or the hub's cache makes inside a checkpoint's own.
_UNTELLING = re.compile(r"(checkpoint|global_step|step|epoch)[-_]?\w*|final|snapshots|[\da-f]{40}")


class Identity(NamedTuple):
    family: Family  # with this checkpoint's block length
    evidence: str


def identify(
    architecture: str, config: Mapping[str, Any], vocab: Container[str], name: str, said: Any = None
) -> Identity:
    """`name` is a hub name or a path. `said` is the user's key `family`, which decides if given.
    `config` also holds the tokenizer's `chat_template`."""
    candidates = {key: one for key, one in FAMILIES.items() if architecture in one.architectures}
    if not candidates:
        raise ValueError(
            f"vllm-dllm knows the model type {config.get('model_type')!r}, but not the "
            f"architecture {architecture!r}. It knows {', '.join(sorted(MODEL_CLASSES))}."
        )
    choices = ", ".join(key for key, family in candidates.items() if not family.refusal)
    # The last part of a path says the most about what the folder holds.
    parts = PurePath(name).parts[::-1]
    if said is None:
        found = next(_signs(architecture, candidates, config, vocab, parts), None)
    elif (key := str(said).strip().lower()) in candidates:
        found = Identity(candidates[key], "the key family")
    else:
        raise ValueError(f"family must be one of {choices} for this checkpoint, not {said!r:.80}.")
    if found is None:
        raise ValueError(
            f"Neither the config nor the name of {name} says which family it is of, and they "
            f"decode differently. Give the key family, in --decoding-config, as one of {choices}."
        )
    if found.family.refusal:
        raise found.family.refused(found.evidence)
    return _with_block_length(found, config, parts)


def _signs(
    architecture: str,
    candidates: Mapping[str, Family],
    config: Mapping[str, Any],
    vocab: Container[str],
    parts: tuple[str, ...],
) -> Iterator[Identity]:
    """Every family that something points to, with the strongest evidence first."""
    families = sorted(candidates.values(), key=lambda family: not family.refusal)
    for family in families if len(families) > 1 else ():
        for key, value in family.signs.config.items():
            if config.get(key) == value:
                yield Identity(family, f"{key}={value} in its config")
    for family in families:
        if family.signs.token and family.signs.token in vocab:
            yield Identity(family, f"the token {family.signs.token} in its tokenizer")
        if family.signs.template and family.signs.template in str(config.get("chat_template")):
            yield Identity(family, f"{family.signs.template} in its chat template")
    first, *variants = candidates.values()
    for part in parts if variants else ():
        for family in (*variants, first):
            if family.signs.name and re.search(family.signs.name, part, re.IGNORECASE):
                yield Identity(family, f"the name {part}")
    if first.signs.is_assumed:
        yield Identity(first, f"the architecture {architecture}")


def _with_block_length(
    found: Identity, config: Mapping[str, Any], parts: tuple[str, ...]
) -> Identity:
    family = found.family
    stated = [(config[key], f"{key} in its config") for key in family.block_keys if key in config]
    # In a folder above the checkpoint's own, -b64 is more likely the size of a batch.
    own = next((part for part in parts if not _UNTELLING.fullmatch(part)), "")
    for part in parts if family.block_in_name else ():
        start = "" if part == own else "(?:SDAR|TraDo).*"
        if match := re.search(start + _BLOCK_IN_NAME, part, re.IGNORECASE):
            stated.append((int(match[1]), f"the name {part}"))
    if not stated:
        return found
    length, source = stated[0]
    evidence = f"{found.evidence}, with blocks of {length} by {source}"
    return Identity(replace(family, block_length=length), evidence)
