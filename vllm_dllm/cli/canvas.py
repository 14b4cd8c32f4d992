"""Turn a request's frames into pictures of its whole answer, one for each step."""

from dataclasses import dataclass, field
from typing import Any

# What a trace highlights. Where a position has several, the first one shows.
MARKS = {
    "remasked": "masked again",
    "rejected": "rejected draft",
    "accepted": "accepted draft",
    "draft": "draft",
    "seed": "seed",
    "written": "just written",
    "anchor": "anchor",
    "pending": "may still change",
    "cluster": "cluster",
}


@dataclass(frozen=True)
class Cell:
    text: str | None  # None is a mask
    confidence: float | None
    marks: tuple[str, ...] = ()


@dataclass
class Canvas:
    label: str
    prompt_length: int
    tokenizer: Any
    steps: list[tuple[str, list[Cell]]] = field(default_factory=list)

    def add(self, frame: dict[str, Any]) -> None:
        start, marks = frame["start"] - self.prompt_length, frame["marks"]
        before = self.steps[-1][1] if self.steps else []
        cells = [Cell(cell.text, cell.confidence) for cell in before[: max(0, start)]]
        for column in range(max(0, -start), len(frame["tokens"])):
            own = tuple(name for name, columns in marks.items() if column in columns)
            hidden = "masked" in own and "draft" not in own
            text = None if hidden else self.tokenizer.decode([frame["tokens"][column]])
            confidence = frame["confidence"][column]
            if confidence is None and start + column < len(before):
                confidence = before[start + column].confidence
            cells.append(Cell(text, confidence, tuple(name for name in own if name != "masked")))
        self.steps.append((frame["phase"], cells))
