"""Accuracy against speed. The settings of one policy share a colour."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from vllm_dllm.cli.answers import Score

_MARKERS = "osD^vP"


def plot_scores(scores: Mapping[str, Score], title: str, path: Path) -> None:
    by_policy = defaultdict(list)
    for label, score in scores.items():
        by_policy[label.partition(":")[0]].append(score)
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, speed in zip(panels, ("tokens_per_pass", "tokens_per_second"), strict=True):
        for index, (policy, points) in enumerate(by_policy.items()):
            points = sorted(points, key=lambda score: score.tokens_per_pass)
            below = [100 * (score.accuracy - score.interval[0]) for score in points]
            above = [100 * (score.interval[1] - score.accuracy) for score in points]
            axes.errorbar(
                [getattr(score, speed) for score in points],
                [100 * score.accuracy for score in points],
                [below, above],
                marker=_MARKERS[index % len(_MARKERS)],
                elinewidth=0.6,
                label=policy,
            )
        axes.set_xlabel(speed.replace("_", " "))
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("accuracy (%), with its 95% interval")
    panels[0].legend()
    figure.savefig(path, dpi=110)
