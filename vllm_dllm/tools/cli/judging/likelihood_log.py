"""`likelihoods.jsonl`: what judges have made of each text, so that none is scored twice."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

VERSION = 1


def _digest(text: Sequence[Sequence[int]]) -> str:
    return hashlib.sha256(json.dumps(text).encode()).hexdigest()[:32]


class LikelihoodLog:
    """A line for each batch. Those of other judges stay in the file, and do not count."""

    def __init__(self, path: Path, judge: dict[str, Any]) -> None:
        self._path, self._judge = path, judge
        self._known: dict[str, float] = {}
        # What follows the last newline was cut off by an interruption.
        whole, newline, _ = (path.read_bytes() if path.exists() else b"").rpartition(b"\n")
        self._cut_at: int | None = len(whole + newline)
        try:
            lines = [json.loads(line) for line in whole.splitlines() if line.strip()]
            later = [line["version"] for line in lines if line["version"] != VERSION]
            for line in () if later else lines:
                if line["judge"] == judge:
                    self._known |= {key: float(v) for key, v in line["likelihoods"].items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ValueError(f"{path} is damaged. Delete it, and it is made again.") from None
        if later:
            raise ValueError(f"{path} has version {later[0]}, and this release reads {VERSION}.")

    def __contains__(self, text: Sequence[Sequence[int]]) -> bool:
        return _digest(text) in self._known

    def __getitem__(self, text: Sequence[Sequence[int]]) -> float:
        return self._known[_digest(text)]

    def add(self, texts: Sequence[Sequence[Sequence[int]]], likelihoods: Sequence[float]) -> None:
        new = dict(zip(map(_digest, texts), likelihoods, strict=True))
        self._known |= new
        line = {"version": VERSION, "judge": self._judge, "likelihoods": new}
        with self._path.open("a") as file:
            if self._cut_at is not None:
                file.truncate(self._cut_at)
                self._cut_at = None
            file.write(json.dumps(line) + "\n")
