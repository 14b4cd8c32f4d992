"""The final number of a worked answer, as GSM8K and MATH mark it."""

import re
from contextlib import suppress
from fractions import Fraction

_NUMBER = (
    r"(?:(?<![A-Za-z\d)])-)?"  # in 10-3, the hyphen is no sign
    r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE][-+]?\d{1,3}(?!\d)|/\d+)?"
)
# "#### 1. Add them" is a heading in Markdown.
_MARKED = rf"####\s*(?!\d+[.)] +\w)({_NUMBER})"
_WORD = r"(?<![\w\\])[^\W\d_]{2,}"
_BOX = "\\boxed{"
# A box that no brace closes ends with its line, its formula or the tag around it.
_OPEN_BOX = re.compile(r"\s*\$?.*?(?=\n|(?<!\\)\$|\\[)\]]|</|\Z)")
_EMPTY_BOX = r"\\boxed\{(?:\s|\\[ ,;!]|\\text\{\s*\})*\}"
# Each puts a box's content where it belongs, just after an opening brace.
_BOX_REPAIRS = {
    r"\\boxed\s+\{": r"\\boxed{",
    r"\\boxed(?= *[-\d])": r"\\boxed{}",
    rf"{_EMPTY_BOX}[ \t]*(?=\{{)": r"\\boxed",
    rf"{_EMPTY_BOX}\s*((?>{_NUMBER}))(?=[.,;]?\s+{_WORD})": r"\\boxed{\1}",
    rf"{_EMPTY_BOX}\s*(?=[-+\N{{MINUS SIGN}}(]?(?:(?:\\?\$|\.)?\d|\\[a-z]))": r"\\boxed{",
    _EMPTY_BOX: "",
}
_SIMPLER = {
    "\N{MINUS SIGN}": "-",
    r"\{,\}": ",",
    r"(?<=\d)(?:\\,|[\u00a0\u2009\u202f])(?=\d{3})": ",",
    # The 2 in 2\frac{1}{2} must not join the 1.
    r"(?<!\d)\\[dt]?frac\s*(?:\{(-?\d+)\}|(\d))\s*(?:\{(\d+)\}|(\d))": r"\1\2/\3\4",
    r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}": r" \1 ",
    r"\\?[$€£%]|\^\\circ|\^\{\\circ\}|°|\\[!()\[\]]|\*\*": "",
    r"\\[ ,;]": " ",
}


def final_number(text: str) -> str | None:
    """The number after the last `####`, or else in the last `\\boxed{}`, or else the last one."""
    text = _simplified(text)
    if marked := re.findall(_MARKED, text):
        return marked[-1]
    if (box := _last_box(text)) is not None:
        return _sole_number(box)
    return next(reversed(re.findall(_NUMBER, text)), None)


def label_number(label: str) -> str | None:
    """As `final_number`, but a formula such as `2\\sqrt{3}` or `(1, 2)` is not its last number."""
    simple = _simplified(label)
    is_prose = re.search(_WORD, simple) and "\\" not in simple
    if is_prose or "####" in simple or _last_box(simple) is not None:
        return final_number(label)
    return _sole_number(simple)


def value_of(number: str | None) -> Fraction | None:
    with suppress(ValueError, ZeroDivisionError):
        numerator, _, denominator = (number or "").replace(",", "").partition("/")
        return Fraction(numerator) / Fraction(denominator or 1)
    return None


def with_last_box_closed(text: str) -> str:
    """LLaDA often leaves out the closing brace, or writes it before the answer."""
    for pattern, replacement in _BOX_REPAIRS.items():
        text = re.sub(pattern, replacement, text)
    before, opening, rest = text.rpartition(_BOX)
    if not opening or _closing_brace(rest) is not None:
        return before + opening + rest
    inside = _OPEN_BOX.findall(rest)[0]
    braces = "}" * (1 + inside.count("{") - inside.count("}"))
    return before + opening + inside + braces + rest[len(inside) :]


def _simplified(text: str) -> str:
    text = with_last_box_closed(text)
    for pattern, replacement in _SIMPLER.items():
        text = re.sub(pattern, replacement, text)
    return text


def _last_box(text: str) -> str | None:
    _, opening, rest = text.rpartition(_BOX)
    return rest[: _closing_brace(rest)] if opening else None


def _closing_brace(after_opening: str) -> int | None:
    depth = 1
    for index, character in enumerate(after_opening):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return index
    return None


def _sole_number(text: str) -> str | None:
    """A number alone, perhaps as `x = 12` or `12 apples`."""
    found = re.fullmatch(rf"\s*\+?({_NUMBER})(?:\s+[^\W\d_]+)*[\s.]*", text.rpartition("=")[2])
    return found[1] if found else None
