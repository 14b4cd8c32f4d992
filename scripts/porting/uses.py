"""What our package takes from vLLM."""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from scripts.porting.source import FUNCTIONS, OURS, Definition, Release, parse
from vllm_dllm.config.vllm_hooks import ALL_OVERRIDES, ALL_PATCHES

# vLLM hands us objects of these classes, so no import of ours names them.
HANDED_TO_US = """
    vllm.v1.core.kv_cache_manager.KVCacheManager vllm.v1.core.block_pool.BlockPool
    vllm.v1.worker.gpu.cudagraph_utils.ModelCudaGraphManager vllm.v1.outputs.LogprobsLists
    vllm.v1.worker.gpu.lora_utils.LoraState vllm.v1.worker.gpu.input_batch.InputBuffers
    vllm.v1.structured_output.StructuredOutputManager vllm.lora.model_manager.LoRAModelManager
""".split()


class Use(NamedTuple):
    module: str
    name: str
    member: str | None = None

    @staticmethod
    def at(path: str) -> "Use":
        module, _, name = path.rpartition(".")
        return Use(module, name)

    def find(self, release: Release) -> Definition | None:
        found = release.find(self.module, self.name)
        return release.members(found).get(self.member) if found and self.member else found


def our_subclasses() -> Iterator[Use]:
    return (Use.at(f"vllm_dllm.{path}") for path in ALL_OVERRIDES)


def overridden() -> Iterator[Use]:
    for subclass, names in zip(our_subclasses(), ALL_OVERRIDES.values(), strict=True):
        yield from (subclass._replace(member=name) for name in names.split())


def patched() -> Iterator[Use]:
    for path in ALL_PATCHES:
        module, _, name = path.partition(":")
        yield Use(module, *name.split("."))


def roles(release: Release) -> dict[Use, str]:
    """Each name of `release` that we rely on, with how. The closest tie comes first."""
    named = named_uses(release)
    by_role: dict[str, Iterable[Use]] = {
        "overridden": overridden(),
        "patched": patched(),
        "calls an override": [each for use in overridden() for each in _callers(use, release)],
        "used": [*named, *_members_that_we_name([*our_subclasses(), *named], release)],
    }
    found: dict[Definition, tuple[Use, str]] = {}
    for role, uses in by_role.items():
        for use in uses:
            if definition := use.find(release):
                found.setdefault(definition, (use, role))
    return dict(found.values())


def named_uses(release: Release) -> list[Use]:
    """What we import, take from a module that we import, or give the path of in a string."""
    uses = set(map(Use.at, HANDED_TO_US))
    for file in _our_files():
        for node in _nodes(file):
            if isinstance(node, ast.ImportFrom) and re.match(r"vllm\b", node.module or ""):
                for alias in node.names:
                    uses.add(Use.at(path := f"{node.module}.{alias.name}"))
                    if release.file(path):
                        uses |= {Use(path, name) for name in _attributes(file)}
            elif isinstance(node, ast.Constant) and re.fullmatch(r"vllm(\.\w+)+", str(node.value)):
                uses.add(Use.at(str(node.value)))
    return sorted(uses)


def _members_that_we_name(classes: list[Use], release: Release) -> Iterator[Use]:
    """No types are followed, so a member counts if our source has its name after any dot."""
    names = {"__init__", "__post_init__"}.union(*map(_attributes, _our_files()))
    for use in classes:
        if (owner := use.find(release)) and owner.is_class:
            yield from (use._replace(member=n) for n in sorted(names & {*release.members(owner)}))


def _callers(override: Use, release: Release) -> Iterator[Use]:
    if owner := release.find(override.module, override.name):
        for name, member in release.members(owner).items():
            if isinstance(member.node, FUNCTIONS) and override.member in _called_on_self(
                member.node
            ):
                yield override._replace(member=name)


@cache
def _called_on_self(function: ast.AST) -> set[str]:
    called = (node.func for node in ast.walk(function) if isinstance(node, ast.Call))
    attributes = (each for each in called if isinstance(each, ast.Attribute))
    return {each.attr for each in attributes if getattr(each.value, "id", None) == "self"}


@cache
def _our_files() -> list[Path]:
    # `rglob` does not enter the two folders that are links, unless it starts in them.
    folders = [OURS, *(each for each in OURS.iterdir() if each.is_symlink())]
    return sorted({file for folder in folders for file in folder.rglob("*.py")})


@cache
def _nodes(file: Path) -> list[ast.AST]:
    return list(ast.walk(parse(file)))


@cache
def _attributes(file: Path) -> set[str]:
    return {node.attr for node in _nodes(file) if isinstance(node, ast.Attribute)}
