"""Turn a request's frames into pictures of its whole answer, one for each step."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_dllm.frontend.report import Report, report_of

Decode = Callable[[tuple[int, ...]], str]
_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Reading(NamedTuple):
    """What a step's pass predicted at a position."""

    guess: str
    confidence: float | None  # of that guess
    shadow: float | None = None  # the probability that a shadow row gave to the token in place


class Cell(NamedTuple):
    text: str | None  # None is a mask
    confidence: float | None  # of the token that it shows, even struck through, or of its guess
    marks: tuple[str, ...] = ()
    undone: str | None = None  # the token or draft that this step took away
    undone_confidence: float | None = None
    reading: Reading | None = None


class Picture(NamedTuple):
    phase: str
    cells: list[Cell]
    shares_pass: bool  # with the step before it


class _Position(NamedTuple):
    token: int | None = None
    confidence: float | None = None


_Change = tuple[tuple[str, ...], Reading | None]  # a step's marks at a position, and what it read


def token_texts(tokens: Sequence[int | None], decode: Decode) -> Iterator[str | None]:
    """What each token adds to the text. A character belongs to the token that completes it."""
    context: tuple[int, ...] = ()  # some tokenizers drop a space at the start of a text
    held: tuple[int, ...] = ()
    shown = 0
    for token in tokens:
        if token is None:
            context, held, shown = (), (), 0
            yield None
            continue
        held += (token,)
        text = decode(context + held)
        added = text.replace(_BROKEN, "")[shown:]
        shown += len(added)
        if not text.endswith(_BROKEN):
            context, held, shown = held, (), len(decode(held).replace(_BROKEN, ""))
        yield added


def _marks_of(flags: list[str], before: _Position) -> tuple[str, ...]:
    """The engine flags as rejected every draft that it did not accept, whatever came of it."""
    if "rejected" in flags:
        renamed = {"rejected": "replacement" if "written" in flags else "discarded"}
    elif "accepted" not in flags and before.token is not None:
        renamed = {"written": "edited"}
    else:
        renamed = {}
    return tuple(renamed.get(flag, flag) for flag in flags if flag != "masked")


def _prediction_at(frame: dict[str, Any], column: int) -> _Position:
    """Verification gives its likeliest token's confidence, and any other step its candidate's."""
    tokens = frame["top" if frame["phase"] == "verify" else "candidate"]
    return _Position(tokens[column], frame["confidence"][column])


def _confidence_of(
    marks: tuple[str, ...], token: int | None, predicted: _Position, before: _Position
) -> float | None:
    """A later pass that reads a filled position predicts anew, which is no news of its token."""
    if token is None:
        has_no_guess = predicted.token is None or "discarded" in marks
        return before.confidence if has_no_guess else predicted.confidence
    if token == before.token:
        return before.confidence
    if predicted.token is None:  # it was written from an earlier step's guess
        return before.confidence if before.token is None else None
    return predicted.confidence if token == predicted.token else None


@dataclass
class Canvas:
    label: str
    prompt_length: int
    max_tokens: int
    end_ids: Collection[int]
    decode: Decode
    guesses_unasked: bool = False  # with lookahead=auto, a report leaves out the rows of misses
    steps: list[Picture] = field(default_factory=list)
    # As the engine last reported them.
    report: Report = field(default_factory=Report)
    answer: str = ""
    tokens: int = 0
    finished: bool = False
    cut_off: bool = False
    _positions: list[_Position] = field(default_factory=list)

    @property
    def passes(self) -> int:
        return self.report.forward_passes

    def follow(self, output: Any) -> None:
        """Catch up with the request's `CompletionOutput`, which must have logprobs."""
        self.report, self.answer = report_of(output), output.text
        self.tokens = len(output.token_ids)
        self.finished, self.cut_off = output.finished(), output.finish_reason == "length"
        for frame in self.report.frames[len(self.steps) :]:
            self.add(frame)
        if self.finished:
            for index, token in enumerate(output.token_ids):
                self._supply_confidence(index, math.exp(output.logprobs[index][token].logprob))

    def _supply_confidence(self, index: int, probability: float) -> None:
        """No frame has that of a drawn replacement. A logprob has that of a token's last write."""
        for step in reversed(self.steps):
            if index >= len(step.cells):
                return
            cell = step.cells[index]
            if cell.text is None or cell.confidence is not None:
                return
            step.cells[index] = cell._replace(confidence=probability)
            if cell.undone is not None:
                return

    def add(self, frame: dict[str, Any]) -> None:
        start = frame["start"] - self.prompt_length
        positions = self._positions[: max(0, start)]
        changes: list[_Change] = [((), None)] * len(positions)
        for column in range(max(0, -start), len(frame["tokens"])):
            index = start + column
            before = self._positions[index] if index < len(self._positions) else _Position()
            flags = [name for name, columns in frame["marks"].items() if column in columns]
            token = None if "masked" in flags and "draft" not in flags else frame["tokens"][column]
            marks, predicted = _marks_of(flags, before), _prediction_at(frame, column)
            positions.append(_Position(token, _confidence_of(marks, token, predicted, before)))
            changes.append((marks, self._reading(predicted, frame["token_probability"][column])))
        self._positions = positions
        self.steps.append(Picture(frame["phase"], list(self._cells(changes)), frame["shares_pass"]))

    def _reading(self, predicted: _Position, shadow: float | None) -> Reading | None:
        if predicted.token is None:
            return None
        text = "∎" if predicted.token in self.end_ids else self.decode((predicted.token,))
        return Reading(text.replace(_BROKEN, "⋯"), predicted.confidence, shadow)

    def _cells(self, changes: list[_Change]) -> Iterator[Cell]:
        texts = token_texts([position.token for position in self._positions], self.decode)
        ended = False
        for index, text in enumerate(texts):
            (token, confidence), (marks, reading) = self._positions[index], changes[index]
            kinds = {
                "past": ended or index >= self.max_tokens,
                "end": token in self.end_ids,
                "part": text == "",
            }
            ended |= kinds["end"] and "draft" not in marks
            marks += tuple(kind for kind in kinds if kinds[kind])
            cell = Cell(text, confidence, marks, reading=reading)
            if not {"remasked", "replacement", "discarded", "edited"}.isdisjoint(marks):
                was = self.steps[-1].cells[index]
                cell = cell._replace(undone=printed(was), undone_confidence=was.confidence)
                if text is None:
                    cell = cell._replace(confidence=was.confidence)
            yield cell


def printed(cell: Cell) -> str:
    """The text that stands for a token."""
    return "∎" if "end" in cell.marks else cell.text or "⋯"


def marks_used(canvases: Sequence[Canvas]) -> set[str]:
    cells = (cell for canvas in canvases for step in canvas.steps for cell in step.cells)
    used = {mark for cell in cells for mark in cell.marks}
    return used | {"rejected"} if "replacement" in used else used
