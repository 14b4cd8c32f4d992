"""A trace as one HTML file, which holds its data and its own viewer."""

import json
from importlib.resources import files
from typing import Any

from vllm_dllm.tools.cli.answers import Generation
from vllm_dllm.tools.cli.tracing.canvas import Canvas, Cell, Picture, marks_used
from vllm_dllm.tools.cli.tracing.legend import MARKS, OWN_PHASE, PHASES, POLICIES, explain_mark
from vllm_dllm.tools.cli.tracing.summary import conditions, cost, totals, verdict, winners

VERSION = 4


def _rounded(probability: float | None) -> float | None:
    return probability and round(probability, 3)


def _entry(cell: Cell) -> list[Any]:
    entry = [cell.text, _rounded(cell.confidence), cell.marks]
    return entry if cell.undone is None else [*entry, cell.undone, _rounded(cell.undone_confidence)]


def _step(picture: Picture) -> dict[str, Any]:
    readings = {index: cell.reading for index, cell in enumerate(picture.cells) if cell.reading}
    return {
        "phase": picture.phase,
        "shares_pass": picture.shares_pass,
        "cells": list(map(_entry, picture.cells)),
        "readings": {
            index: [guess, _rounded(confidence), _rounded(shadow)]
            for index, (guess, confidence, shadow) in readings.items()
        },
    }


def _run(canvas: Canvas, wins: bool) -> dict[str, Any]:
    return {
        "label": canvas.label,
        "about": POLICIES.get(canvas.label.partition(":")[0].lower(), ""),
        "passes": canvas.passes,
        "totals": totals(canvas),
        "cost": cost(canvas),
        "cut_off": canvas.cut_off,
        "wins": wins,
        "answer": canvas.answer,
        "steps": list(map(_step, canvas.steps)),
    }


def page(model: str, prompt: str, generation: Generation, canvases: list[Canvas]) -> str:
    used = marks_used(canvases)
    marks = [mark for mark in MARKS if mark in used] + sorted(used - MARKS.keys())
    phases = (step.phase for canvas in canvases for step in canvas.steps if step.phase)
    best = {canvas.label for canvas in winners(canvases)}
    trace = {
        "version": VERSION,
        "model": model,
        "prompt": prompt,
        "sampling": {
            "temperature": generation.temperature,
            "seed": generation.seed,
            "max_tokens": generation.max_tokens,
            "chat": generation.chat,
        },
        "conditions": conditions(generation),
        "verdict": verdict(canvases),
        "marks": {mark: explain_mark(mark)[0] for mark in marks},
        "meanings": {mark: explain_mark(mark)[1] for mark in marks},
        "phases": {phase: PHASES.get(phase, OWN_PHASE) for phase in phases},
        "runs": [_run(canvas, canvas.label in best) for canvas in canvases],
    }
    # With no "<" in it, no text can close the script element.
    data = json.dumps(trace, separators=(",", ":")).replace("<", "\\u003c")
    return files(__package__).joinpath("trace.html").read_text("utf-8").replace("TRACE_DATA", data)
