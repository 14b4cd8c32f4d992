"""How the functions and classes that we rely on differ between two releases."""

import ast
import difflib
import re
from collections.abc import Iterator
from typing import NamedTuple

from scripts.porting.source import FUNCTIONS, Definition, Release, own_members
from scripts.porting.uses import Use, our_subclasses, roles

_LIKENESS = 0.5  # of two functions' words, from which one may be the other under a new name


class Body(NamedTuple):
    summary: str
    diff: list[str]


class HookChanges:
    def __init__(self, old: Release, new: Release) -> None:
        self._old, self._new = old, new
        self.gone: list[str] = []
        self.parameters: list[str] = []
        self.bodies: list[Body] = []
        self.clashes = list(self._clashes())
        for use, role in roles(old).items():
            self._compare(use, role)

    def _compare(self, use: Use, role: str) -> None:
        before, after = use.find(self._old), use.find(self._new)
        assert before is not None
        label = f"{before.name} ({role}, {before.file.relative_to(self._old.package)})"
        if after is None:
            if use.member and not self._new.find(use.module, use.name):
                return  # its class is gone, and has its own line
            after = self._successor(use, before)
            guess = f": probably now {after.module}.{after.name}" if after else ""
            self.gone.append(label + guess)
        if after is None or before.node is after.node:
            return
        if isinstance(before.node, FUNCTIONS) and isinstance(after.node, FUNCTIONS):
            if (was := _parameters(before.node)) != (now := _parameters(after.node)):
                added = [f"+{each}" for each in now if each not in was]
                dropped = [f"-{each}" for each in was if each not in now]
                self.parameters.append(f"{label}: {', '.join(dropped + added) or 'another order'}")
            if _code(before.node) != _code(after.node):
                old, new = (f"{each.file}:{each.name}" for each in (before, after))
                diff = list(difflib.unified_diff(before.lines, after.lines, old, new))
                signs = [line[0] for line in diff[2:]]
                self.bodies.append(Body(f"{label}: +{signs.count('+')} -{signs.count('-')}", diff))

    def _successor(self, use: Use, before: Definition) -> Definition | None:
        """The same name in another module, or else the likest function with a new name."""
        if use.member:
            owners = [each.find(use.module, use.name) for each in (self._old, self._new)]
            was, now = self._old.members(owners[0]), self._new.members(owners[1])
        else:
            defines = re.compile(rf"^(class|def|async def) {before.name}\b".encode(), re.MULTILINE)
            for module, file in self._new.files("**/*.py").items():
                if before.name.encode() in (text := file.read_bytes()) and defines.search(text):
                    return self._new.find(module, before.name)
            was, now = self._old.names(before.module), self._new.names(before.module)
        if not isinstance(before.node, FUNCTIONS):
            return None
        fresh = [
            each for n, each in now.items() if n not in was and isinstance(each.node, FUNCTIONS)
        ]
        likeness = {each: _likeness(before, each) for each in fresh}
        best = max(fresh, key=likeness.__getitem__, default=None)
        return best if best and likeness[best] >= _LIKENESS else None

    def _clashes(self) -> Iterator[str]:
        """Our subclass would take such a name over without meaning to."""
        for use in our_subclasses():
            if ours := use.find(self._old):
                added = self._new.members(ours).keys() - self._old.members(ours).keys()
                yield from (f"{use.name}.{n}" for n in sorted(added & own_members(ours).keys()))


def _parameters(function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[str]:
    """With their defaults, and without their types."""
    taken = function.args
    positional = [*taken.posonlyargs, *taken.args]
    defaults = [*[None] * (len(positional) - len(taken.defaults)), *taken.defaults]
    pairs = zip([*positional, *taken.kwonlyargs], [*defaults, *taken.kw_defaults], strict=True)
    named = [f"{each.arg}={ast.unparse(value)}" if value else each.arg for each, value in pairs]
    stars = {"*": taken.vararg, "**": taken.kwarg}
    return named + [star + each.arg for star, each in stars.items() if each]


def _code(function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[str]:
    """Without comments or a docstring."""
    body = function.body[1:] if ast.get_docstring(function) else function.body
    return [type(function).__name__, *map(ast.dump, [*function.decorator_list, *body])]


def _likeness(one: Definition, other: Definition) -> float:
    first, second = ("".join(each.lines).split() for each in (one, other))
    return difflib.SequenceMatcher(None, first, second, autojunk=False).ratio()
