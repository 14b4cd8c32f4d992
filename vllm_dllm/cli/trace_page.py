"""A trace as one HTML file, which holds its data and its own viewer."""

import json
from importlib.resources import files
from typing import Any

from vllm_dllm.cli.canvas import Canvas, Cell, marks_used, verdict
from vllm_dllm.cli.trace_legend import MARKS, OWN_PHASE, PHASES, POLICIES, explain_mark

VERSION = 2


def _entry(cell: Cell) -> list[Any]:
    entry = [cell.text, cell.confidence and round(cell.confidence, 3), cell.marks]
    return entry if cell.undone is None else [*entry, cell.undone]


def _run(canvas: Canvas) -> dict[str, Any]:
    return {
        "label": canvas.label,
        "about": POLICIES.get(canvas.label.partition(":")[0].lower(), ""),
        "passes": canvas.passes,
        "answer": canvas.answer,
        "steps": [{"phase": p, "cells": list(map(_entry, cells))} for p, cells in canvas.steps],
    }


def page(model: str, prompt: str, canvases: list[Canvas]) -> str:
    used = marks_used(canvases)
    marks = [mark for mark in MARKS if mark in used] + sorted(used - MARKS.keys())
    phases = (step.phase for canvas in canvases for step in canvas.steps if step.phase)
    trace = {
        "version": VERSION,
        "model": model,
        "prompt": prompt,
        "verdict": verdict(canvases),
        "marks": {mark: explain_mark(mark)[0] for mark in marks},
        "meanings": {mark: explain_mark(mark)[1] for mark in marks},
        "phases": {phase: PHASES.get(phase, OWN_PHASE) for phase in phases},
        "runs": list(map(_run, canvases)),
    }
    # With no "<" in it, no text can close the script element.
    data = json.dumps(trace, separators=(",", ":")).replace("<", "\\u003c")
    return files(__package__).joinpath("trace.html").read_text("utf-8").replace("TRACE_DATA", data)
