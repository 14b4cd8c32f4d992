"""`vllm-dllm trace`: the engine's steps, in the terminal and as a page."""

import argparse
import time
from collections.abc import Iterator
from functools import cache
from typing import Any
from unicodedata import category

from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.text import Text

from vllm_dllm.decoding.defaults import defaults_of
from vllm_dllm.frontend.settings import Setting, checked_settings, parse_setting
from vllm_dllm.tools.cli.answers import Generation
from vllm_dllm.tools.cli.tracing.canvas import Canvas, Cell, printed
from vllm_dllm.tools.cli.tracing.legend import MARKS
from vllm_dllm.tools.cli.tracing.page import page
from vllm_dllm.tools.cli.tracing.summary import conditions, cost, counted, verdict
from vllm_dllm.tools.engine import parse_engine_flags, running_engine

_SHADES = "·░▒▓"  # a mask, by its confidence
_STYLES = {
    "past": "dim",
    "remasked": "strike white on red",
    "rejected": "strike black on bright_red",
    "replacement": "black on bright_cyan",
    "discarded": "strike dim",
    "accepted": "black on bright_green",
    "draft": "italic magenta",
    "edited": "bold cyan",
    "seed": "black on yellow",
    "written": "bold green",
    "shadowed": "white on dark_violet",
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
    decode = cache(lambda tokens: tokenizer.decode(list(tokens)))
    defaults, limit, canvases = defaults_of(llm), generation.max_tokens, []
    for index, (label, setting) in enumerate(settings.items()):
        keys = defaults.with_plain_passes(setting)
        is_auto = defaults.resolve(keys, limit)["lookahead"] == "auto"
        canvases.append(Canvas(label, length, limit, defaults.model.end_ids, decode, is_auto))
        params = generation.params(keys)
        params.logprobs = 0  # for the confidences that frames lack
        # Without a salt, later settings would get the prompt's rows from the first for nothing.
        engine.add_request(str(index), {**encoded, "cache_salt": str(index)}, params)
    while engine.has_unfinished_requests():
        for output in engine.step():
            canvases[int(output.request_id)].follow(output.outputs[0])
        yield canvases


def _harmless(text: str) -> str:
    """A model's control characters must not reach the terminal."""
    return "".join("?" if category(c) == "Cc" and c != "\n" else c for c in text)


def _styled(cell: Cell) -> Text:
    style = next((style for mark, style in _STYLES.items() if mark in cell.marks), "")
    if cell.text is None and cell.undone is None:
        return Text(_SHADES[min(3, int(4 * (cell.confidence or 0)))], style or "dim")
    if cell.text is None:
        return Text(_harmless(cell.undone or ""), style)
    text = Text(_harmless(cell.text and printed(cell)), style)
    if "replacement" in cell.marks:
        return Text.assemble((_harmless(cell.undone or ""), _STYLES["rejected"]), text)
    return text


def _picture(canvases: list[Canvas]) -> Group:
    panels: list[Any] = []
    for canvas in (canvas for canvas in canvases if canvas.steps):
        phase, cells, _ = canvas.steps[-1]  # with lookahead, a pass can take several steps
        title = Text(f"{canvas.label}: step {len(canvas.steps)} {phase}".strip())
        body = Text().join(map(_styled, cells))
        if canvas.finished:
            ending = "cut off after" if canvas.cut_off else "done in"
            title += f", {ending} {counted(canvas.passes, 'pass', 'passes')}"
            body.append(f"\n{cost(canvas)}", "bold red" if canvas.cut_off else "dim")
        panels.append(Panel(body, title=title, title_align="left"))
    legend = Text("  ").join(Text(MARKS[mark][0], style) for mark, style in _STYLES.items())
    return Group(*panels, legend + f"  {_SHADES} mask, by confidence  ∎ end token")


def run(args: argparse.Namespace) -> int:
    if not args.prompt.strip():
        raise ValueError("The prompt is empty.")
    given = [parse_setting(text) for text in args.decoding or ()]
    generation, console = Generation.from_args(args), Console()
    engine_args = parse_engine_flags(args.engine_flags)
    with running_engine(args.model, {"trace": True}, **engine_args) as llm:
        settings = checked_settings(given, defaults_of(llm))
        with Live(console=console, auto_refresh=False) as live:
            for canvases in _steps(llm, args.prompt, generation, settings):
                live.update(_picture(canvases), refresh=True)
                time.sleep(args.delay if console.is_terminal else 0)
    print(f"\n{conditions(generation)}\n{verdict(canvases)}")
    if args.html:
        args.html.write_text(page(args.model, args.prompt, generation, canvases), "utf-8")
        print(f"Wrote {args.html}.")
    return 0
