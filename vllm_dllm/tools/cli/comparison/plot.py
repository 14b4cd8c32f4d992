"""Quality against speed, as a figure for a paper."""

import math
import re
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

from vllm_dllm.tools.cli.comparison.answer_log import replacing
from vllm_dllm.tools.cli.comparison.curves import Curve, Point, curves_of
from vllm_dllm.tools.cli.comparison.names import Names
from vllm_dllm.tools.cli.measures import Measure

# Okabe and Ito's colours and three of Tol's, chosen for colour-blind readers. With five shapes, no
# pair of a colour and a shape comes again in 45 curves.
_COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #882255 #999933 #332288".split()
_SHAPES = "s^Dvp"
_SIZE, _GROWTH = 6.0, 4.5  # of a marker, in points
_MOST_TAGGED = 4  # with more curves beside the baseline, each gets a panel for its tags
_COLUMNS = 4  # of those panels
# Publishers refuse a PDF with fonts of type 3, which is the default.
_STYLE: Any = {"pdf.fonttype": 42, "svg.fonttype": "none", "text.parse_math": False, "font.size": 9}
_SPEEDS = {"tokens_per_pass": "Tokens per forward pass", "tokens_per_second": "Tokens per second"}


class _Series(NamedTuple):
    curve: Curve
    tags: list[str]  # one beside each point
    legend: str
    style: dict[str, Any]
    has_panel: bool = False

    @property
    def measure(self) -> Measure:
        return self.curve.points[0].score.measure


class _Mark(NamedTuple):
    at: tuple[float, float]
    tag: str
    style: dict[str, Any]


class Look(NamedTuple):
    title: str = ""
    names: Names = Names()
    y_range: Sequence[float] | None = None
    x_ranges: Sequence[Sequence[float] | None] = (None, None)  # one for each of the speeds


def save_plots(points: Sequence[Point], look: Look, folder: Path) -> None:
    figure = draw(points, look)
    with matplotlib.rc_context(_STYLE):
        for name in ("plot.png", "plot.svg", "plot.pdf"):
            with replacing(folder / name) as path:
                figure.savefig(path, dpi=200)


def draw(points: Sequence[Point], look: Look) -> Figure:
    series = _series(points, look.names)
    apart = [each for each in series if each.has_panel]
    heights = [4.4 + 0.12 * len(series), 0.3 + 2.1 * math.ceil(len(apart) / _COLUMNS)]
    with matplotlib.rc_context(_STYLE):
        size = 10, sum(heights) if apart else heights[0]
        figure = Figure(figsize=size, dpi=72, layout="constrained")
        FigureCanvasAgg(figure)  # at 72 dpi, a pixel is a point
        if apart:
            above, below = figure.subfigures(2, squeeze=False, height_ratios=heights)[:, 0]
            marks = _draw_values(above, series, look) | _draw_gains(below, apart)
        else:
            marks = _draw_values(figure, series, look)
        # Markers and tags are placed by where they fall on the page, so the layout is fixed first.
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
        for axes, own in marks.items():
            shown = _merged(axes, [mark for mark in own if _is_in_range(axes, mark)])
            _draw_tags(axes, shown, _draw_markers(axes, shown))
    return figure


def _series(points: Sequence[Point], names: Names) -> list[_Series]:
    """The baseline, and then the others in the order of the table."""
    curves = sorted(curves_of(points), key=lambda curve: min(map(points.index, curve.points)))
    series, alone = [], 0
    gaining = [c for c in curves if c.option and any(point.gain for point in c.points)]
    is_crowded = len(gaining) > _MOST_TAGGED
    looks = zip(cycle(_COLOURS), cycle(_SHAPES))
    for curve in sorted(curves, key=lambda curve: not curve.is_baseline):
        tags, legend = curve.values, curve.label(names)
        if curve.is_baseline:
            legend, style = (
                f"{legend} (the baseline)",
                {"color": "black", "marker": "o", "ls": "--"},
            )
            if is_crowded:
                tags[1:-1] = [""] * (len(tags) - 2)
        else:
            colour, shape = next(looks)
            style = {"color": colour, "marker": shape, "ls": "-" if curve.option else ""}
        if curve.option is None:
            tags = [chr(ord("A") + alone % 26) * (alone // 26 + 1)]
            legend, alone = f"{tags[0]}: {legend}", alone + 1
        has_panel = is_crowded and curve in gaining
        series.append(_Series(curve, tags, legend, style | {"lw": 1.1}, has_panel))
    return series


def _draw_values(part: Any, series: list[_Series], look: Look) -> dict[Axes, list[_Mark]]:
    part.suptitle(textwrap.fill(look.title, 120))
    panels, marks = part.subplots(1, 2, sharey=True), {}
    for axes, speed, limits in zip(panels, _SPEEDS, look.x_ranges, strict=True):
        marks[axes] = [mark for each in series for mark in _draw_value(axes, each, speed)]
        axes.set_xlabel(_SPEEDS[speed])
        _tidy(axes, 0.1, 0.12)
        if limits:
            axes.set_xlim(*limits)
    if look.y_range:
        panels[0].set_ylim(*look.y_range)
    measure = series[0].measure
    unit = "%" if measure.is_share else measure.unit
    panels[0].set_ylabel(f"{measure.name.capitalize()} ({unit}), with its 95% interval")
    if measure.is_share:
        (low, high), ticks = panels[0].get_ylim(), panels[0].get_yticks()
        panels[0].set_yticks([tick for tick in ticks if max(0, low) <= tick <= min(100, high)])
    keys = [
        Line2D([], [], label=textwrap.fill(each.legend, 70), fillstyle="none", **each.style)
        for each in series
    ]
    part.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
    return marks


def _draw_value(axes: Axes, series: _Series, speed: str) -> list[_Mark]:
    """A point that is also in a panel of gains has its tag and its interval only there."""
    marks, intervals, scale = [], [], series.measure.scale
    for (_, score, gain, *_), tag in zip(series.curve.points, series.tags, strict=True):
        is_bare, at = series.has_panel and gain, (getattr(score, speed), scale * score.value)
        marks.append(_Mark(at, "" if is_bare else tag, series.style))
        intervals.append((score.value, score.value) if is_bare else score.value_interval)
    _draw_line(axes, marks, scale * np.array(intervals))
    return marks


def _draw_gains(part: Any, series: list[_Series]) -> dict[Axes, list[_Mark]]:
    part.supxlabel(_SPEEDS["tokens_per_pass"], size=9)
    scale, unit = series[0].measure.scale, series[0].measure.unit
    part.supylabel(f"{unit.capitalize()} over the baseline (paired 95% interval)", size=9)
    rows, marks = math.ceil(len(series) / _COLUMNS), {}
    panels = part.subplots(rows, math.ceil(len(series) / rows), sharey=True).ravel()
    for axes, (curve, tags, legend, style, _) in zip(panels, series, strict=False):
        gains = [
            (p.score, p.gain, tag) for p, tag in zip(curve.points, tags, strict=True) if p.gain
        ]
        marks[axes] = [
            _Mark((s.tokens_per_pass, scale * g.value), tag, style) for s, g, tag in gains
        ]
        _draw_line(axes, marks[axes], scale * np.array([gain.interval for _, gain, _ in gains]))
        _tidy(axes, 0.15, 0.1)
        axes.axhline(0, color="black", ls="--", lw=0.9)
        axes.set_title(textwrap.fill(re.sub(r",(?! )", ", ", legend), 36), size=8)
    for unused in panels[len(series) :]:
        unused.remove()
    return marks


def _draw_line(axes: Axes, marks: list[_Mark], intervals: np.ndarray) -> None:
    (xs, ys), style = np.array([mark.at for mark in marks]).T, marks[0].style
    lows, highs = intervals.T
    axes.vlines(xs, lows, highs, colors=style["color"], linewidth=0.7, alpha=0.45)
    axes.plot(xs, ys, color=style["color"], ls=style["ls"], lw=style["lw"])


def _tidy(axes: Axes, *margins: float) -> None:
    axes.margins(*margins)
    axes.grid(alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)


def _is_in_range(axes: Axes, mark: _Mark) -> bool:
    return axes.viewLim.contains(*mark.at)


def _merged(axes: Axes, marks: list[_Mark]) -> list[_Mark]:
    """Neighbours on a curve that fall on one spot share a marker, whose tag lists them."""
    merged = marks[:1]
    for mark in marks[1:]:
        last = merged[-1]
        here, there = axes.transData.transform([mark.at, last.at])
        if mark.style is last.style and np.hypot(*(here - there)) < _SIZE / 4:
            merged[-1] = last._replace(tag=", ".join(filter(None, [last.tag, mark.tag])))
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
    along_lines = np.concatenate([_sampled(line) for line in axes.lines])
    for mark, marker in zip(marks, markers, strict=True):
        if not mark.tag:
            continue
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


def _sampled(line: Line2D) -> np.ndarray:
    return line.get_transform().transform(line.get_path().interpolated(60).vertices)
