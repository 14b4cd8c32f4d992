"""What a trace says of its runs as a whole, in the terminal and on the page alike."""

from collections.abc import Sequence

from vllm_dllm.tools.cli.answers import Generation
from vllm_dllm.tools.cli.tracing.canvas import Canvas


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def conditions(generation: Generation) -> str:
    """The sampling settings, which all runs have in common."""
    # A policy can draw at temperature 0 too, so the seed always counts.
    greedy = "" if generation.temperature else " (greedy)"
    return (
        f"Every run has temperature {generation.temperature:g}{greedy}, seed {generation.seed} and "
        f"at most {counted(generation.max_tokens, 'token')}"
        f"{'' if generation.chat else ', with no chat template'}."
    )


def totals(canvas: Canvas) -> dict[str, int]:
    report, cells = canvas.report, (cell for step in canvas.steps for cell in step.cells)
    return {
        "tokens": canvas.tokens,
        "rows": report.rows,
        "guesses": report.guesses,
        "accepted_guesses": report.accepted_guesses,
        "drafts": report.drafts,
        "accepted_drafts": report.accepted_drafts,
        "shadow_checks": sum("shadowed" in cell.marks for cell in cells),
        "remasks": report.remasks,
        "refreshes": report.refreshes,
    }


def cost(canvas: Canvas) -> str:
    """A finished run's totals in words, less those that are 0."""
    total, passes = totals(canvas), counted(canvas.passes, "pass", "passes")
    guesses = counted(total["guesses"], "guess", "guesses")
    if canvas.guesses_unasked and total["guesses"] > total["accepted_guesses"]:
        guesses += ", and under auto the rows of its misses are not counted"
    extras = {
        "guesses": f"Lookahead hit {total['accepted_guesses']} of {guesses}.",
        "drafts": f"It kept {total['accepted_drafts']} of {counted(total['drafts'], 'draft')}.",
        "shadow_checks": f"Shadow rows made {counted(total['shadow_checks'], 'check')}.",
        "remasks": f"It took back {counted(total['remasks'], 'token')}.",
        "refreshes": f"It redid {counted(total['refreshes'], 'step')} from a fresh cache.",
    }
    tokens, spent = counted(canvas.tokens, "token"), f"{passes} and {counted(total['rows'], 'row')}"
    whole = f"Cut off at {tokens}, after" if canvas.cut_off else f"In all, {tokens} took"
    return " ".join(
        [f"{whole} {spent}.", *(words for name, words in extras.items() if total[name])]
    )


def winners(canvases: Sequence[Canvas]) -> list[Canvas]:
    """The whole answers with the fewest passes, if they beat another whole answer."""
    whole = [canvas for canvas in canvases if not canvas.cut_off]
    best = [canvas for canvas in whole if all(canvas.passes <= other.passes for other in whole)]
    return best if len(best) < len(whole) else []


def _names(canvases: Sequence[Canvas]) -> str:
    return " and ".join(canvas.label for canvas in canvases)


def verdict(canvases: Sequence[Canvas]) -> str:
    """Who needed the fewest passes and rows. An answer that was cut off does not compete."""
    cut = [canvas for canvas in canvases if canvas.cut_off]
    whole = [canvas for canvas in canvases if not canvas.cut_off]
    if not whole:
        subject = _names(cut) if len(cut) == 1 else "Every answer"
        return f"{subject} was cut off by the length limit. Raise --max-tokens to see the end."
    sentences = [_on_passes(whole, is_everyone=not cut)]
    fewest = min(canvas.report.rows for canvas in whole)
    if len(frugal := [canvas for canvas in whole if canvas.report.rows == fewest]) < len(whole):
        also = "It also" if len(frugal) == 1 else "They also"
        subject = also if frugal == winners(whole) else _names(frugal)
        sentences.append(f"{subject} needed the fewest rows: {fewest:,}.")
    if len({canvas.answer for canvas in whole}) > 1:
        sentences.append("The answers differ, so compare them too.")
    elif len(whole) > 1:
        sentences.append(f"All {'that finished ' if cut else ''}gave the same answer.")
    if cut:
        verb = "was" if len(cut) == 1 else "were"
        sentences.append(f"{_names(cut)} {verb} cut off by the length limit, and cannot win.")
    return " ".join(sentences)


def _on_passes(whole: Sequence[Canvas], is_everyone: bool) -> str:
    if best := winners(whole):
        return f"{_names(best)} needed the fewest forward passes: {best[0].passes:,}."
    subject = "Every setting" if is_everyone and len(whole) > 1 else _names(whole)
    return f"{subject} needed {counted(whole[0].passes, 'forward pass', 'forward passes')}."
