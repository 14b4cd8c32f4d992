"""Accuracy against speed, as a figure for a paper."""

import textwrap
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from vllm_dllm.cli.comparison.answer_log import replacing
from vllm_dllm.cli.comparison.curves import Curve, Point, baseline_of, curves_of

# Okabe and Ito's colours, which colour-blind readers can tell apart. With five shapes, no pair
# of a colour and a shape comes again before the thirtieth curve.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_SHAPES = "s^Dvp"
_SIZE, _GROWTH = 6.0, 4.5  # of a marker, in points
_STYLE: Any = {"svg.fonttype": "none", "text.parse_math": False, "font.size": 9}
_SPEEDS = {"tokens_per_pass": "Tokens per forward pass", "tokens_per_second": "Tokens per second"}


class _Series(NamedTuple):
    curve: Curve
    tags: list[str]  # one beside each point
    legend: str
    style: dict[str, Any]


class _Mark(NamedTuple):
    at: tuple[float, float]
    tag: str
    style: dict[str, Any]


def save_plots(points: Sequence[Point], title: str, folder: Path) -> None:
    figure = draw(points, title)
    with matplotlib.rc_context(_STYLE):
        for name in ("plot.png", "plot.svg"):
            with replacing(folder / name) as path:
                figure.savefig(path, dpi=200)


def draw(points: Sequence[Point], title: str) -> Figure:
    series = _series(curves_of(points))
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(10, 4.4 + 0.12 * len(series)), dpi=72, layout="constrained")
        FigureCanvasAgg(figure)  # at 72 dpi, a pixel is a point
        figure.suptitle(textwrap.fill(title, 120))
        panels = figure.subplots(1, 2, sharey=True)
        marks = [_draw_lines(axes, series, s) for axes, s in zip(panels, _SPEEDS, strict=True)]
        panels[0].set_ylabel("Accuracy (%), with its 95% interval")
        low, high = panels[0].get_ylim()
        panels[0].set_yticks(
            [t for t in panels[0].get_yticks() if max(0, low) <= t <= min(100, high)]
        )
        keys = [Line2D([], [], label=s.legend, fillstyle="none", **s.style) for s in series]
        figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
        # Markers and tags are placed by where they fall on the page, so the layout is fixed first.
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
        for axes, own in zip(panels, marks, strict=True):
            shown = _merged(axes, own)
            _draw_tags(axes, shown, _draw_markers(axes, shown))
    return figure


def _series(curves: list[Curve]) -> list[_Series]:
    baseline, series, alone = baseline_of(curves), [], 0
    looks = zip(cycle(_COLOURS), cycle(_SHAPES))
    for curve in sorted(curves, key=lambda curve: curve is not baseline):
        tags, legend = curve.values, curve.label
        if curve is baseline:
            legend, style = (
                f"{legend} (the baseline)",
                {"color": "black", "marker": "o", "ls": "--"},
            )
        else:
            colour, shape = next(looks)
            style = {"color": colour, "marker": shape, "ls": "-" if curve.option else ""}
        if curve.option is None:
            tags = [chr(ord("A") + alone % 26) * (alone // 26 + 1)]
            legend, alone = f"{tags[0]}: {legend}", alone + 1
        series.append(_Series(curve, tags, textwrap.fill(legend, 70), style | {"lw": 1.1}))
    return series


def _draw_lines(axes: Axes, series: list[_Series], speed: str) -> list[_Mark]:
    marks = []
    for curve, tags, _, style in series:
        scores = [point.score for point in curve.points]
        xs, ys = [getattr(score, speed) for score in scores], [100 * s.accuracy for s in scores]
        lows, highs = 100 * np.array([score.interval for score in scores]).T
        axes.vlines(xs, lows, highs, colors=style["color"], linewidth=0.7, alpha=0.35)
        axes.plot(xs, ys, color=style["color"], ls=style["ls"], lw=style["lw"])
        marks += [_Mark((x, y), tag, style) for x, y, tag in zip(xs, ys, tags, strict=True)]
    axes.set_xlabel(_SPEEDS[speed])
    axes.margins(0.1, 0.12)
    axes.grid(alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    return marks


def _merged(axes: Axes, marks: list[_Mark]) -> list[_Mark]:
    """Neighbours on a curve that fall on one spot share a marker, whose tag lists them."""
    merged = marks[:1]
    for mark in marks[1:]:
        last = merged[-1]
        here, there = axes.transData.transform([mark.at, last.at])
        if mark.style is last.style and np.hypot(*(here - there)) < _SIZE / 4:
            merged[-1] = last._replace(tag=f"{last.tag}, {mark.tag}")
        else:
            merged.append(mark)
    return merged


def _draw_markers(axes: Axes, marks: list[_Mark]) -> list[Bbox]:
    """They are hollow, and one that falls on another is drawn around it. Returns their boxes."""
    drawn: list[tuple[np.ndarray, float]] = []
    for mark in marks:
        centre = axes.transData.transform(mark.at)
        under = [size for at, size in drawn if np.hypot(*(at - centre)) < _SIZE / 2]
        drawn.append((centre, max(under) + _GROWTH if under else _SIZE))
        style: Any = mark.style | {"ls": "", "fillstyle": "none", "markersize": drawn[-1][1]}
        axes.plot(*mark.at, scalex=False, scaley=False, clip_on=False, zorder=3, **style)
    return [Bbox([at - size / 2, at + size / 2]).padded(1) for at, size in drawn]


def _draw_tags(axes: Axes, marks: list[_Mark], markers: list[Bbox]) -> None:
    """Each takes the nearest free place. A thin line leads back to its point."""
    taken = list(markers)
    angles = np.radians([60, 120, -60, -120, 90, -90, 30, 150, -30, -150, 0, 180])
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    along_lines = np.concatenate([_sampled(axes, line) for line in axes.lines])
    for mark, marker in zip(marks, markers, strict=True):
        colour, centre = mark.style["color"], marker.get_points().mean(0)
        tag = axes.text(0, 0, mark.tag, color=colour, size=7.5, ha="center", va="center", zorder=4)
        half = np.array(tag.get_window_extent().size) / 2 + 1
        places = (centre + (half + gap) * way for gap in range(9, 200, 5) for way in directions)
        for place in places:
            box = Bbox([place - half, place + half])
            is_inside = axes.bbox.count_contains(box.get_points()) == 2
            if is_inside and not box.count_overlaps(taken) and not box.count_contains(along_lines):
                break
        else:  # with hundreds of points, there may be no free place
            place, box = centre + half, Bbox([centre, centre + 2 * half])
        taken.append(box)
        tag.set_position(tuple(axes.transData.inverted().transform(place)))
        way = (place - centre) / np.hypot(*(place - centre))
        ends = [centre + way * (marker.width / 2 - 1), np.clip(centre, box.min, box.max)]
        xs, ys = axes.transData.inverted().transform(ends).T
        axes.plot(xs, ys, color=colour, lw=0.4, scalex=False, scaley=False)


def _sampled(axes: Axes, line: Line2D) -> np.ndarray:
    return axes.transData.transform(line.get_path().interpolated(60).vertices)
