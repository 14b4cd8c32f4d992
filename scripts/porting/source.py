"""A release of vLLM, read as text. Importing it would need its own torch and kernels."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import vllm_dllm

OURS = Path(vllm_dllm.__file__).parent
FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


@dataclass(frozen=True)
class Definition:
    module: str
    name: str  # with its class's, if it has one
    node: ast.AST
    file: Path

    @property
    def is_class(self) -> bool:
        return isinstance(self.node, ast.ClassDef)

    @property
    def lines(self) -> list[str]:
        assert isinstance(self.node, ast.stmt)
        every = self.file.read_text(encoding="utf-8").splitlines(keepends=True)
        return every[self.node.lineno - 1 : self.node.end_lineno]


class Release:
    """Our own package counts as part of it, so that our classes' bases lead into it."""

    def __init__(self, package: Path) -> None:
        self.package = package
        self.names, self.members = cache(self._names), cache(self._members)

    def file(self, module: str) -> Path | None:
        top, *rest = module.split(".")
        if root := {"vllm": self.package, "vllm_dllm": OURS}.get(top):
            path = root.joinpath(*rest)
            return next((f for f in (path / "__init__.py", Path(f"{path}.py")) if f.exists()), None)
        return None

    def files(self, pattern: str) -> dict[str, Path]:
        """By module."""
        found = {f.relative_to(self.package).with_suffix(""): f for f in self.package.glob(pattern)}
        return {".".join(("vllm", *path.parts)): file for path, file in sorted(found.items())}

    def find(self, module: str, name: str) -> Definition | None:
        """What `module` calls `name`, wherever it imports that from."""
        found = self.names(module).get(name)
        if found is None or not isinstance(found.node, ast.ImportFrom):
            return found
        package = module if found.file.stem == "__init__" else module.rpartition(".")[0]
        origin = resolve_name("." * found.node.level + (found.node.module or ""), package)
        alias = next(each for each in found.node.names if (each.asname or each.name) == name)
        return (origin != module and self.find(origin, alias.name)) or found

    def _names(self, module: str) -> dict[str, Definition]:
        if not (file := self.file(module)):
            return {}
        named = _named(parse(file).body)
        return {name: Definition(module, name, node, file) for name, node in named}

    def ancestors(self, owner: Definition) -> Iterator[Definition]:
        """`owner` first. Those from other packages are left out."""
        yield owner
        for base in getattr(owner.node, "bases", ()):
            name = ast.unparse(base).partition("[")[0]
            if (parent := self.find(owner.module, name)) and parent.is_class and parent != owner:
                yield from self.ancestors(parent)

    def _members(self, owner: Definition) -> dict[str, Definition]:
        """All that a class has from vLLM, its own and inherited."""
        theirs = [each for each in self.ancestors(owner) if each.module.startswith("vllm.")]
        members: dict[str, Definition] = {}
        for ancestor in reversed(theirs):
            own = own_members(ancestor)
            # A subclass that sets a field of its base has not defined it anew.
            members = own | members | {n: m for n, m in own.items() if isinstance(m.node, ast.stmt)}
        return members


@cache
def own_members(owner: Definition) -> dict[str, Definition]:
    """A class's methods and fields, and the attributes that it sets on `self`."""
    assert isinstance(owner.node, ast.ClassDef)
    named: list[tuple[str, ast.AST]] = [
        (node.attr, node)
        for node in ast.walk(owner.node)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and getattr(node.value, "id", None) == "self"
    ]
    return {
        name: Definition(owner.module, f"{owner.name}.{name}", node, owner.file)
        for name, node in (*named, *_named(owner.node.body))
    }


def parse(file: Path) -> ast.Module:
    return _parse(file.read_bytes())


@cache
def _parse(text: bytes) -> ast.Module:
    """A file that two releases share gives both the same nodes, which need no comparing."""
    return ast.parse(text)


def _named(statements: Sequence[ast.stmt]) -> Iterator[tuple[str, ast.stmt]]:
    for node in statements:
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            yield node.name, node
        elif isinstance(node, ast.ImportFrom):
            yield from ((alias.asname or alias.name, node) for alias in node.names)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from ((target.id, node) for target in targets if isinstance(target, ast.Name))
        elif isinstance(node, ast.If | ast.Try):
            # The first branch wins, since under TYPE_CHECKING it has the true definition.
            yield from _named([*node.orelse, *node.body])
