"""Compile a JSON schema so that every answer which ends is JSON, and whitespace must end too.

As vLLM compiles it, a model can write whitespace until `max_tokens`, and xgrammar lets raw control
characters into a string whose length is bounded.
"""

import json
import re
from typing import Any

from vllm.v1.structured_output.backend_types import StructuredOutputOptions as Kind

MAX_WHITESPACE = 24  # characters in a row: a new line, and the indentation of a few levels
_ANY_BUT_A_BREAK, _ANY_BUT_A_CONTROL = r"[^\"\\\r\n]", r"[^\0-\x1f\"\\]"
# guidance lets its pattern of whitespace repeat, so only that after a separator can be bounded.
_SOME_WHITESPACE = rf"[\x20\x0A\x0D\x09]{{0,{MAX_WHITESPACE}}}"
_GUIDANCE_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": f",{_SOME_WHITESPACE}",
    "key_separator": f":{_SOME_WHITESPACE}",
}
_NESTED_FORMATS = "content", "elements", "tags"


def make_json_strict(manager: Any) -> None:
    """`manager` is vLLM's StructuredOutputManager. The backend outlines has neither fault."""
    get_backend = manager._get_backend
    rewrites = {"xgrammar": _for_xgrammar, "guidance": _for_guidance}

    def get_strict_backend(name: str) -> Any:
        is_new, backend = name not in manager.backends, get_backend(name)
        if is_new and name in rewrites:
            compile_grammar, is_compact = backend.compile_grammar, backend.disable_any_whitespace

            def compile_strictly(kind: Kind, spec: str, *args: Any, **kwargs: Any) -> Any:
                if kind == Kind.JSON_OBJECT:
                    kind, spec = Kind.JSON, '{"type": "object"}'
                return compile_grammar(*rewrites[name](kind, spec, is_compact), *args, **kwargs)

            backend.compile_grammar = compile_strictly
        return backend

    manager._get_backend = get_strict_backend


def _for_xgrammar(kind: Kind, spec: str, is_compact: bool) -> tuple[Kind, str]:
    import xgrammar

    if kind == Kind.JSON:
        compact = {"any_whitespace": False, "separators": (",", ":")}
        options = compact if is_compact else {"max_whitespace_cnt": MAX_WHITESPACE}
        grammar = xgrammar.Grammar.from_json_schema(spec, **options)
        return Kind.GRAMMAR, _strict_text(str(grammar))
    if kind != Kind.STRUCTURAL_TAG:
        return kind, spec
    tag = json.loads(spec)
    if "structures" in tag:  # the older form
        tags = [
            {"type": "tag", "begin": each["begin"], "end": each["end"]}
            | {"content": {"type": "json_schema", "json_schema": each["schema"]}}
            for each in tag["structures"]
        ]
        triggered = {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}
        tag = {"type": "structural_tag", "format": triggered}
    return kind, json.dumps(tag | {"format": _strict_format(tag["format"])})


def _strict_format(part: Any) -> Any:
    """Of a structural tag, such as a tool call's."""
    import xgrammar

    if not isinstance(part, dict):
        return list(map(_strict_format, part)) if isinstance(part, list) else part
    if part.get("type") != "json_schema":
        return part | {name: _strict_format(part[name]) for name in _NESTED_FORMATS if name in part}
    part = part | {"max_whitespace_cnt": part.get("max_whitespace_cnt") or MAX_WHITESPACE}
    text = str(xgrammar.Grammar.from_structural_tag({"type": "structural_tag", "format": part}))
    if _ANY_BUT_A_BREAK not in text:
        return part
    return {"type": "grammar", "grammar": _strict_text(text)}


def _strict_text(grammar: str) -> str:
    """xgrammar prints "ße" as \\xdfe, and would read that back as one character."""
    grammar = re.sub(r"\\\\|\\x", lambda found: found[0].replace("x", "u00"), grammar)
    return grammar.replace(_ANY_BUT_A_BREAK, _ANY_BUT_A_CONTROL)


def _for_guidance(kind: Kind, spec: str, is_compact: bool) -> tuple[Kind, str]:
    if is_compact or kind not in (Kind.JSON, Kind.STRUCTURAL_TAG):
        return kind, spec
    parsed = json.loads(spec)
    schemas = [parsed] if kind == Kind.JSON else [each["schema"] for each in parsed["structures"]]
    for schema in schemas:
        if isinstance(schema, dict):
            schema.setdefault("x-guidance", _GUIDANCE_OPTIONS)
    return kind, json.dumps(parsed)
