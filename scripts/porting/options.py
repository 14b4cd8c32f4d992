"""What two releases offer a user or a plugin: flags, routes, fields and their defaults."""

import ast
import re
from collections.abc import Iterator, Set

from scripts.porting.source import Definition, Release, parse
from scripts.porting.uses import Use, named_uses

_FLAG = re.compile(r"""add_argument\(\s*["'](--[\w-]+)""")
_ROUTE = re.compile(r"""\.(get|post|put|patch|delete|websocket|\w*route)\(\s*["'](/[^"']*)""")
_OF_REQUESTS = re.compile(r"vllm\.sampling_params|vllm\.entrypoints\..*(protocol|serving)")


def differences(old: Set[str], new: Set[str]) -> list[str]:
    return [f"+ {each}" for each in sorted(new - old)] + [f"- {each}" for each in sorted(old - new)]


def flags(release: Release) -> set[str]:
    """The engine's, and the server's, which are made from the fields of a class."""
    found = set()
    for module, file in (
        release.files("engine/*.py") | release.files("entrypoints/**/cli_args.py")
    ).items():
        found |= set(_FLAG.findall(file.read_text(encoding="utf-8")))
        for name, owner in release.names(module).items():
            if owner.is_class and name.endswith("FrontendArgs"):
                found |= {f"--{field.replace('_', '-')}" for field in _defaults(owner, release)}
    return found


def routes(release: Release) -> set[str]:
    texts = (
        file.read_text(encoding="utf-8") for file in release.files("entrypoints/**/*.py").values()
    )
    return {f"{path} ({verb})" for text in texts for verb, path in _ROUTE.findall(text)}


class FieldChanges:
    """Of every config, and of every class that we name."""

    def __init__(self, old: Release, new: Release) -> None:
        self.of_requests: list[str] = []
        self.of_others: list[str] = []
        self.defaults: list[str] = []
        classes = {use.find(old): use for use in (*_configs(old), *named_uses(old))}
        for before, use in classes.items():
            if not (before and before.is_class and (after := use.find(new))):
                continue
            was, now = _defaults(before, old), _defaults(after, new)
            if before.name != "EngineArgs":  # its fields are the flags
                listed = self.of_requests if _OF_REQUESTS.match(before.module) else self.of_others
                listed += differences(*({f"{use.name}.{name}" for name in f} for f in (was, now)))
            changed = (name for name in was if now.get(name, was[name]) != was[name])
            self.defaults += [f"{use.name}.{name}: {was[name]} -> {now[name]}" for name in changed]


def _configs(release: Release) -> Iterator[Use]:
    for module, file in release.files("config/*.py").items():
        yield from (Use(module, n.name) for n in parse(file).body if isinstance(n, ast.ClassDef))


def _defaults(owner: Definition, release: Release) -> dict[str, str]:
    """Each public field's default, as its source has it. An enum's members count as fields."""
    return {
        name: _default(member.node.value)
        for name, member in release.members(owner).items()
        if isinstance(member.node, ast.Assign | ast.AnnAssign) and not name.startswith("_")
    }


def _default(value: ast.expr | None) -> str:
    if isinstance(value, ast.Call) and ast.unparse(value.func).lower().endswith("field"):
        given = {each.arg: each.value for each in value.keywords}
        if factory := given.get("default_factory"):
            return f"({ast.unparse(factory)})()"
        if ast.unparse(value.func) != "get_field":  # which takes another class's default
            value = given.get("default") or next(iter(value.args), None)
    return ast.unparse(value) if value else "no default"
