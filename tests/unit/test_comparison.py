"""The statistics, curves and figure of `eval`."""

from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pytest

from vllm_dllm.decoding.presets import read_preset
from vllm_dllm.frontend.settings import check_names, label_of, parse_setting, parse_sweeps
from vllm_dllm.tools.cli.answers import Answer, Score
from vllm_dllm.tools.cli.comparison.curves import Point, curves_of
from vllm_dllm.tools.cli.comparison.gains import Gain, gains_over, mean_of
from vllm_dllm.tools.cli.comparison.names import Names
from vllm_dllm.tools.cli.comparison.plot import Look, draw, save_plots
from vllm_dllm.tools.cli.measures import LIKELIHOOD_RATIO


def point(setting, right, speed):
    score = Score(100, right, int(100 * speed), 100, 1.0)
    return Point(parse_setting(setting), score, is_baseline=setting.startswith("threshold"))


def test_wilsons_interval():
    assert Score(100, 90, 1, 1, 1).value_interval == pytest.approx((0.8256, 0.9448), abs=1e-4)


def test_seeds_narrow_the_interval_only_as_far_as_their_answers_differ():
    def interval(right):
        return Score.over_seeds([Answer("", 1, 1)] * 200, right, 1, prompts=100).value_interval

    first = [True, False] * 50
    assert interval(first + first) == pytest.approx(Score(100, 50, 1, 1, 1).value_interval)
    unrelated = [True, True, False, False] * 25
    assert interval(first + unrelated) == pytest.approx(Score(200, 100, 1, 1, 1).value_interval)


def test_a_sweep_is_every_combination_after_the_baseline():
    labels = list(map(label_of, parse_sweeps(["asrd:probe=0, 1,verify=true,window=2,3"], True)))
    assert labels[:2] == ["threshold:threshold=0.1", "threshold:threshold=0.2"]
    assert labels[11:] == [f"asrd:probe={p},verify=true,window={w}" for p in "01" for w in "23"]
    assert len(parse_sweeps(["asrd:probe=0,1"], False)) == 2
    assert len(parse_sweeps(["dico", "threshold:threshold=0.5,0.9"], True)) == 3
    assert parse_setting("asrd:window=2,window=3") == {"decoding": "asrd", "window": "3"}


def test_a_bundled_preset_stands_in_a_policys_place():
    preset = read_preset("asrd-mask")
    assert parse_setting("ASRD-mask") == preset
    swept = parse_sweeps(["asrd-mask:threshold=0.5,0.6"], False)
    assert swept == [preset | {"threshold": value} for value in ("0.5", "0.6")]
    with pytest.raises(ValueError, match="Bundled presets: asrd-mask"):
        check_names([parse_setting("asrd-masks")])


def test_a_curve_joins_numbers_and_never_two_rules():
    texts = ["threshold:threshold=0.9,0.5,0.70", "asrd:verify_from=token,mask,window=10,2", "dico"]
    curves = curves_of([point(label_of(setting), 1, 1) for setting in parse_sweeps(texts, True)])
    assert [(curve.label(Names()), curve.values) for curve in curves] == [
        ("threshold, by threshold", ["0.5", "0.7", "0.9"]),
        ("asrd:verify_from=token, by window", ["2", "10"]),
        ("asrd:verify_from=mask, by window", ["2", "10"]),
        ("dico", []),
    ]


def counts(right, speed, prompts=100):
    """The first `right` prompts are the ones that it gets right."""
    return [np.arange(prompts) < right, np.full(prompts, speed), np.ones(prompts)]


def test_a_method_is_held_against_the_baseline_at_its_own_speed():
    rows = [(88, 2), (50, 8), (90, 4), (80, 6), (89, 1), (10, 9)]
    gains = gains_over([0, 1, 2], np.array([counts(*row) for row in rows]))
    values = [gain and gain.value for gain in gains]
    assert values == [None, None, None, pytest.approx(0.1), pytest.approx(-0.01), None]


def test_the_gains_interval_pairs_the_prompts():
    rows = [(600, 2), (600, 8), (630, 4), (600, 4), (570, 4)]
    *_, better, same, worse = gains_over([0, 1], np.array([counts(*row, 1000) for row in rows]))
    # Only 30 prompts differ. Unpaired, the interval would reach 4.3 points each way.
    radius = 1.96 * (0.03 * 0.97 / 1000) ** 0.5
    assert better.interval == pytest.approx((0.03 - radius, 0.03 + radius), abs=0.002)
    assert same.interval == pytest.approx((0, 0))
    assert mean_of([better, better]).interval == pytest.approx(better.interval)
    assert mean_of([better, worse]).interval == pytest.approx((-0.0076, 0.0076), abs=0.002)


def test_nothing_in_the_figure_hides_anything_else(tmp_path):
    points = [point(f"threshold:threshold=0.{n}", 100, 4) for n in (7, 8, 9)]
    points += [point(f"asrd:window={n}", 100, 4 + n // 4 / 2) for n in (2, 3, 4)]
    points += [point("fixed", 100, 1), point("dico:seeds=2", 60, 9), point("s2d2", 100, 4)]
    for axes in draw(points, Look()).axes:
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

    save_plots(points, Look(title := "<b> & $x_1$"), tmp_path)
    assert b"/Type3" not in (tmp_path / "plot.pdf").read_bytes()
    texts = {element.text for element in ElementTree.parse(tmp_path / "plot.svg").iter()}
    assert {title, "B: dico:seeds=2", "threshold, by threshold (the baseline)"} <= texts


def test_each_of_many_curves_gets_a_panel_of_its_gains():
    points = [point(f"threshold:threshold=0.{n}", 10 * n, 10 - n) for n in range(1, 10)]
    for policy in "abcde":
        gain = Gain(0.03, np.array([0.01, 0.05]))
        points += [point(f"{policy}:k={k}", 50, k)._replace(gain=gain) for k in (2, 3)]
    points.append(point("e:k=20", 5, 20))  # faster than the baseline, and so without a gain
    by_pass, _, *panels = draw(points, Look()).axes
    assert sorted(tag.get_text() for tag in by_pass.texts) == ["0.1", "0.9", "20"]
    assert [panel.get_title() for panel in panels] == [f"{policy}, by k" for policy in "abcde"]
    for panel in panels:
        assert [tag.get_text() for tag in panel.texts] == ["2", "3"]
        assert panel.lines[0].get_xydata().tolist() == [[2, 3], [3, 3]]


def test_a_gain_does_not_depend_on_the_sign_of_the_values():
    rows = np.array([counts(*row) for row in [(88, 2), (50, 8), (90, 4), (80, 6), (89, 1)]])
    rows[:, 0] -= 7
    *_, better, worse = gains_over([0, 1, 2], rows)
    assert (better.value, worse.value) == pytest.approx((0.1, -0.01))


def test_the_interval_of_nats_and_the_share_of_repeated_words():
    answers = [Answer("The cat, the hat.", 1, 1)] * 100
    score = Score.over_seeds(answers, [-5, -1] * 50, 1, 100, LIKELIHOOD_RATIO)
    assert score.value_interval == pytest.approx((-3.394, -2.606), abs=1e-3)
    assert score.repetition == 0.25


def test_a_label_names_a_bundled_preset_and_gives_the_setting_back():
    for label in ("asrd-mask", "asrd-mask:threshold=0.8,window=3", "fast", "asrd:verify_from=mask"):
        assert label_of(parse_setting(label)) == label
    assert label_of(parse_setting("asrd-mask:verify_from=token")).startswith("asrd:")
    texts = ["asrd-mask:threshold=0.9,0.95", "fast:refresh_below=0.95,0.99"]
    curves = curves_of([Point(s, Score(1, 1, 1, 1, 1)) for s in parse_sweeps(texts, False)])
    assert [curve.label(Names()) for curve in curves] == [
        "asrd-mask, by threshold",
        "threshold:threshold=0.97,cache=dual, by refresh_below",
    ]


def test_the_figure_takes_names_and_leaves_out_what_is_beyond_its_ranges():
    points = [point(f"asrd-mask:threshold=0.{n}", 10 * n, 10 - n) for n in (1, 7, 9)]
    points += [point("asrd:window=3", 80, 2), point("dico:seeds=2", 100, 8)]
    names = Names([("asrd-mask", "Ours"), ("dico", "DiCo"), ("DICO:seeds=2.0", "Two seeds")])
    figure = draw(points, Look("", names, (60, 100), ((0, 4), None)))
    legend = [text.get_text() for text in figure.legends[0].get_texts()]
    assert legend == ["Ours, by threshold", "A: asrd:window=3", "B: Two seeds"]
    by_pass, by_second = figure.axes
    assert (by_pass.get_xlim(), by_second.get_ylim()) == ((0, 4), (60, 100))
    assert sorted(tag.get_text() for tag in by_pass.texts) == ["0.7", "0.9", "A"]
    assert sorted(tag.get_text() for tag in by_second.texts) == ["0.7", "0.9", "A", "B"]
