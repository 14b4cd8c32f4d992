"""Constraints for the tests, each with a check of an answer that needs no grammar backend."""

import json
import re
from functools import cache

import jsonschema
import torch
import xgrammar
from vllm.sampling_params import StructuredOutputsParams


def record(required=None, **properties):
    required = list(properties) if required is None else required
    shape = {"type": "object", "properties": properties, "required": required}
    return shape | {"additionalProperties": False}


def array(items, least=0, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


FLAG, NULL = {"type": "boolean"}, {"type": "null"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
WORD = {"type": "string", "pattern": "^[a-zé ]{0,4}$"}
CITY = {"enum": ["東京", "Zürich", "São Paulo", "🙂"]}
TREE = {"$ref": "#/$defs/tree"}
SCHEMAS = [
    FLAG,
    DIGIT,
    WORD,
    CITY,
    {"const": "café"},
    {"type": "integer", "minimum": -500, "maximum": 5000},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
    {"type": "string", "format": "date"},
    {"anyOf": [DIGIT, NULL, CITY]},
    {"enum": [1, "one", None, True]},
    array(FLAG),
    array(CITY, 2, 2),
    array(array(DIGIT, 1, 2), 1, 2),
    {"type": "array", "prefixItems": [DIGIT, WORD], "items": False, "minItems": 2},
    record(ok=FLAG),
    record(name=WORD, age=DIGIT),
    record(["id"], id=DIGIT, note=WORD, seen=FLAG),
    record([], left=FLAG, right=FLAG),
    record(where=record(city=CITY, rank=DIGIT)),
    record(**{"größe": DIGIT, "名前": WORD}),
    record(rows=array(record(x=DIGIT), 1, 2)),
    {"$defs": {"tree": record(v=DIGIT, next={"anyOf": [TREE, NULL]})}, **TREE},
]
REGEXES = [
    r"[0-9]{3}-[0-9]{4}",
    r"(yes|no|maybe)[.!]",
    r"[a-f]{2,9}@(é|ü)\.org",
    r"[A-Z][a-z]{3,20}",
]
SUMS = 'root ::= term ("+" term){1,3}\nterm ::= [0-9] | "(" [a-c] ")"'
TAGGED = {"type": "tag", "begin": "<f>", "end": "</f>"}
TAGGED["content"] = {"type": "json_schema", "json_schema": record(n=DIGIT)}


def _fits(schema):
    return lambda text: jsonschema.validate(json.loads(text), schema) is None


def _matches(regex):
    return lambda text: re.fullmatch(regex, text) is not None


CONSTRAINTS = [
    *(({"json": schema}, _fits(schema)) for schema in SCHEMAS),
    *(({"regex": regex}, _matches(regex)) for regex in REGEXES),
    ({"grammar": SUMS}, _matches(r"(\d|\([a-c]\))(\+(\d|\([a-c]\))){1,3}")),
    ({"choice": ["red", "green", "緑"]}, _matches("red|green|緑")),
    ({"json_object": True}, _fits({"type": "object"})),
    (
        {"structural_tag": json.dumps({"type": "structural_tag", "format": TAGGED})},
        _matches(r'<f>\{\s*"n"\s*:\s*\d\s*\}</f>'),
    ),
]
COMPACT = {"backend": "xgrammar", "disable_any_whitespace": True}


def constrained(constraint):
    return {"structured_outputs": StructuredOutputsParams(**constraint)}


@cache
def _compiler(tokenizer, vocab_size):
    return xgrammar.GrammarCompiler(
        xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=vocab_size)
    )


class PlainGrammar:
    """xgrammar alone, asked afresh about each answer, for the reference loop."""

    def __init__(self, engine, constraint):
        self.tokenizer, self.model = engine.llm.get_tokenizer(), engine.defaults.model
        compiler = _compiler(self.tokenizer, self.model.vocab_size)
        if "json" in constraint:
            self.compiled = compiler.compile_json_schema(
                constraint["json"], any_whitespace=False, separators=(",", ":")
            )
        else:
            self.compiled = compiler.compile_regex(constraint["regex"])

    def _after(self, answer):
        matcher = xgrammar.GrammarMatcher(self.compiled, override_stop_tokens=[*self.model.end_ids])
        assert all(matcher.accept_token(token) for token in answer)
        return matcher

    def next_tokens(self, answer):
        bitmask = xgrammar.allocate_token_bitmask(1, self.model.vocab_size)
        self._after(answer).fill_next_token_bitmask(bitmask)
        bits = (bitmask[0, :, None] >> torch.arange(32)) & 1
        return set(bits.flatten().nonzero()[:, 0].tolist())

    def forced_tokens(self, answer):
        try:
            text = self._after(answer).find_jump_forward_string()
        except UnicodeDecodeError:
            return []
        return self.tokenizer.encode(text, add_special_tokens=False)
