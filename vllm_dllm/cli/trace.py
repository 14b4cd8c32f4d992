"""`vllm-dllm trace`: the engine's steps, in the terminal and as a page."""

import argparse
import json
import re
import time
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.text import Text

from vllm_dllm.cli.answers import Generation
from vllm_dllm.cli.canvas import MARKS, Canvas, Cell
from vllm_dllm.cli.settings import Setting, checked_settings, parse_setting
from vllm_dllm.offline.engine import defaults_of, parse_engine_flags, running_engine

VERSION = 1
_SHADES = "·░▒▓"  # a mask, by its confidence
_STYLES = {
    "remasked": "white on red",
    "rejected": "black on bright_red",
    "accepted": "black on bright_green",
    "draft": "italic magenta",
    "seed": "black on yellow",
    "written": "bold green",
    "anchor": "bold blue",
    "pending": "underline",
    "cluster": "yellow",
}


def _steps(
    llm: Any, prompt: str, generation: Generation, settings: dict[str, Setting]
) -> Iterator[list[Canvas]]:
    """Run all settings as one batch. Yields after each pass of the engine."""
    engine, encoded = llm.llm_engine, generation.encode(llm, prompt)
    length, tokenizer = len(encoded["prompt_token_ids"]), llm.get_tokenizer()
    canvases = [Canvas(label, length, tokenizer) for label in settings]
    for index, setting in enumerate(settings.values()):
        engine.add_request(str(index), dict(encoded), generation.params(setting))
    while engine.has_unfinished_requests():
        for output in engine.step():
            canvas = canvases[int(output.request_id)]
            for frame in output.outputs[0].spec_decode_metrics.frames[len(canvas.steps) :]:
                canvas.add(frame)
        yield canvases


def _styled(cell: Cell) -> Text:
    style = next((_STYLES[mark] for mark in MARKS if mark in cell.marks), "")
    if cell.text is None:
        return Text(_SHADES[min(3, int(4 * (cell.confidence or 0)))], style or "dim")
    text = re.sub(r"^<\|.*\|>$", "∎", cell.text)
    # A model's control characters must not reach the terminal.
    return Text("".join(c if c.isprintable() or c == "\n" else "?" for c in text), style)


def _picture(canvases: list[Canvas], step: int) -> Group:
    panels: list[Any] = []
    for canvas in (canvas for canvas in canvases if canvas.steps):
        shown = min(step, len(canvas.steps))
        phase, cells = canvas.steps[shown - 1]
        title = Text(f"{canvas.label}: step {shown} {phase}".strip())
        panels.append(Panel(Text().join(map(_styled, cells)), title=title, title_align="left"))
    legend = Text("  ").join(Text(meaning, _STYLES[mark]) for mark, meaning in MARKS.items())
    return Group(*panels, legend + f"  {_SHADES} mask, by confidence")


def page(model: str, prompt: str, canvases: list[Canvas]) -> str:
    def entry(cell: Cell) -> list[Any]:
        return [cell.text, cell.confidence and round(cell.confidence, 3), cell.marks]

    runs = [
        {
            "label": canvas.label,
            "steps": [{"phase": p, "cells": list(map(entry, cells))} for p, cells in canvas.steps],
        }
        for canvas in canvases
    ]
    trace = {"version": VERSION, "model": model, "prompt": prompt, "marks": MARKS, "runs": runs}
    # With no "<" in it, no text can close the script element.
    data = json.dumps(trace, separators=(",", ":")).replace("<", "\\u003c")
    return files(__package__).joinpath("trace.html").read_text("utf-8").replace("TRACE_DATA", data)


def run(args: argparse.Namespace) -> int:
    if not args.prompt.strip():
        raise ValueError("The prompt is empty.")
    given = [parse_setting(text) for text in args.decoding or ()]
    generation, console = Generation.from_args(args), Console()
    engine_args = parse_engine_flags(args.engine_flags)
    with running_engine(args.model, {"trace": True}, **engine_args) as llm:
        settings = checked_settings(given, defaults_of(llm))
        with Live(console=console, auto_refresh=False) as live:
            for step, canvases in enumerate(_steps(llm, args.prompt, generation, settings), 1):
                live.update(_picture(canvases, step), refresh=True)
                time.sleep(args.delay if console.is_terminal else 0)
    if args.html:
        args.html.write_text(page(args.model, args.prompt, canvases), "utf-8")
        print(f"\nWrote {args.html}.")
    return 0
