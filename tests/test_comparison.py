"""The statistics, curves and figure of `eval`."""

from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pytest

from vllm_dllm.cli.answers import Answer, Score
from vllm_dllm.cli.comparison.curves import Point, baseline_of, curves_of, gain_over
from vllm_dllm.cli.comparison.plot import draw, save_plots
from vllm_dllm.cli.settings import label_of, parse_setting, parse_sweeps


def point(setting, right, speed):
    return Point(parse_setting(setting), Score(100, right, int(100 * speed), 100, 1.0))


def test_wilsons_interval():
    assert Score(100, 90, 1, 1, 1).interval == pytest.approx((0.8256, 0.9448), abs=1e-4)


def test_seeds_narrow_the_interval_only_as_far_as_their_answers_differ():
    def interval(right):
        return Score.over_seeds([Answer("", 1, 1)] * 200, right, 1, prompts=100).interval

    first = [True, False] * 50
    assert interval(first + first) == pytest.approx(Score(100, 50, 1, 1, 1).interval)
    unrelated = [True, True, False, False] * 25
    assert interval(first + unrelated) == pytest.approx(Score(200, 100, 1, 1, 1).interval)


def test_a_sweep_is_every_combination_after_the_baseline():
    labels = list(map(label_of, parse_sweeps(["asrd:probe=0, 1,verify=true,window=2,3"], True)))
    assert labels[:2] == ["threshold:threshold=0.3", "threshold:threshold=0.5"]
    assert labels[8:] == [f"asrd:probe={p},verify=true,window={w}" for p in "01" for w in "23"]
    assert len(parse_sweeps(["asrd:probe=0,1"], False)) == 2
    assert len(parse_sweeps(["dico", "threshold:threshold=0.5,0.9"], True)) == 3
    assert parse_setting("asrd:window=2,window=3") == {"decoding": "asrd", "window": "3"}


def test_a_method_is_held_against_the_baseline_at_its_own_speed():
    points = [
        point("threshold:threshold=0.9", 88, 2),
        point("threshold:threshold=0.5", 50, 8),
        point("threshold:threshold=0.70", 90, 4),
        point("asrd:window=10", 80, 6),
        point("asrd:window=2", 89, 1),
        point("dico", 10, 9),
    ]
    curves = curves_of(points)
    assert [(curve.label, curve.values) for curve in curves] == [
        ("threshold, by threshold", ["0.5", "0.7", "0.9"]),
        ("asrd, by window", ["2", "10"]),
        ("dico", []),
    ]
    gains = [gain_over(baseline_of(curves), each) for each in points]
    assert gains == [None, None, None, pytest.approx(0.1), pytest.approx(-0.01), None]


def test_nothing_in_the_figure_hides_anything_else(tmp_path):
    points = [point(f"threshold:threshold=0.{n}", 100, 4) for n in (7, 8, 9)]
    points += [point(f"asrd:window={n}", 100, 4 + n // 4 / 2) for n in (2, 3, 4)]
    points += [point("fixed", 100, 1), point("dico:seeds=2", 60, 9), point("s2d2", 100, 4)]
    for axes in draw(points, "").axes:
        tags = sorted(tag.get_text() for tag in axes.texts)
        assert tags == ["0.7, 0.8, 0.9", "2, 3", "4", "A", "B", "C"]
        boxes = [tag.get_window_extent() for tag in axes.texts]
        assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
        markers = [line for line in axes.lines if line.get_fillstyle() == "none"]
        assert len(markers) == len(tags)
        for one, other in combinations(markers, 2):
            apart = np.subtract(
                *(axes.transData.transform(m.get_xydata()[0]) for m in (one, other))
            )
            assert np.hypot(*apart) > 3 or abs(one.get_markersize() - other.get_markersize()) > 3

    save_plots(points, title := "<b> & $x_1$", tmp_path)
    texts = {element.text for element in ElementTree.parse(tmp_path / "plot.svg").iter()}
    assert {title, "B: dico:seeds=2", "threshold, by threshold (the baseline)"} <= texts
