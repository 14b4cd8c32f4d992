"""The file in which `vllm-dllm tune` keeps every setting that it has tried."""

import argparse
import json
from datetime import UTC, datetime
from typing import Any, NamedTuple

from vllm_dllm.frontend.settings import Setting, label_of
from vllm_dllm.tools.cli.answers import FIGURES, Score
from vllm_dllm.tools.cli.measures import Measure

VERSION = 1


class Trial(NamedTuple):
    setting: Setting
    score: Score | None  # None if the engine refused the setting
    fault: str | None = None  # why it cannot win


class TrialLog:
    """A line is added as each trial ends, so an interruption or a later run loses none."""

    def __init__(self, args: argparse.Namespace, measure: Measure) -> None:
        self.path = args.out.with_suffix(".trials.jsonl")
        self._run: dict[str, Any] = {
            "version": VERSION,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "model": args.model,
            "task": args.task,
            "engine_flags": args.engine_flags,
            "measure": measure.name,
            "unit": measure.unit,
            "judge": args.judge,
        }

    def add(self, stage: str, trial: Trial) -> None:
        setting, score, fault = trial
        line = {"stage": stage, "label": label_of(setting), "setting": setting, "fault": fault}
        figures = score.figures if score else dict.fromkeys(FIGURES)
        with self.path.open("a") as file:
            file.write(json.dumps(self._run | line | figures) + "\n")
