"""`answers.jsonl`: every answer that a folder's runs have got, from which all else is made."""

import fcntl
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vllm_dllm.cli.answers import Answer
from vllm_dllm.cli.settings import Setting, canonical

VERSION = 2  # version 1 has one seed, and lacks `policies` and the run's `stop` and `lora`
_MEANINGS = {
    "prompts": "set of prompts (--task, --prompts, --seed, --template, --system or --shots)",
    "chat": "--no-chat",
    "engine_flags": "set of flags for vLLM",
    "lora": "adapter",
}


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Runs on one folder take turns. The system frees the lock of one that is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another run to finish with {folder}.", file=sys.stderr, flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to. An interruption leaves the old file whole."""
    partial = path.with_name(f".{path.name}")
    yield partial
    partial.replace(path)


class AnswerLog:
    """A header line that identifies the run, then a line for each finished batch.

    A setting's answers go through the prompts in order, and start again for each further seed.
    """

    def __init__(self, path: Path, run: dict[str, Any]) -> None:
        self._path, self._run = path, run
        self._batches: list[dict[str, Any]] = []
        self.policies: list[str] = []  # those that the model took, when an engine last ran
        # What follows the last newline was cut off by an interruption.
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        if not lines:
            return
        try:
            header, *batches = [json.loads(line) for line in lines if line.strip()]
            if (version := header["version"]) in range(1, VERSION + 1):
                stored = {"stop": [], "lora": None} | header["run"]
                self._batches = [_parsed(batch) for batch in batches]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is damaged. Delete it, or choose another --out.") from None
        if version not in range(1, VERSION + 1):
            raise ValueError(f"{path} has version {version}, and this release reads {VERSION}.")
        # Keys that no file gave are among the flags, which are compared too.
        compared = [key for key in run if key != "decoding_config" or run[key] is not None]
        if other := [_MEANINGS.get(key, key) for key in compared if stored.get(key) != run[key]]:
            raise ValueError(
                f"{path} holds a run with another {', '.join(other)}. Choose another --out."
            )
        self.policies = header.get("policies", [])

    @property
    def settings(self) -> list[Setting]:
        unique: list[Setting] = []
        for batch in self._batches:
            if batch["setting"] not in unique:
                unique.append(batch["setting"])
        return unique

    def as_stored(self, setting: Setting) -> Setting:
        """The spelling under which the log has this setting, if it does."""
        alike = (stored for stored in self.settings if canonical(stored) == canonical(setting))
        return setting if setting in self.settings else next(alike, setting)

    def finished(self, setting: Setting, most: int | None = None) -> tuple[list[Answer], float]:
        """The first `most` answers, and their seconds. No batch spans two seeds."""
        answers: list[Answer] = []
        seconds = 0.0
        for batch in self._batches:
            if batch["setting"] == setting and (most is None or len(answers) < most):
                answers += batch["answers"]
                seconds += batch["seconds"]
        return answers, seconds

    def add(self, setting: Setting, answers: list[Answer], seconds: float) -> None:
        self._batches.append({"setting": setting, "seconds": seconds, "answers": answers})
        with self._path.open("a") as file:
            file.write(_line(self._batches[-1]))

    def prepare_to_add(self, policies: list[str]) -> None:
        """Write the file afresh: in the current version, and without a line that was cut off."""
        self.policies = policies
        header = {"version": VERSION, "run": self._run, "policies": policies}
        with replacing(self._path) as path:
            path.write_text(json.dumps(header) + "\n" + "".join(map(_line, self._batches)))


def _parsed(batch: dict[str, Any]) -> dict[str, Any]:
    answers = [Answer(**answer) for answer in batch["answers"]]
    return {"setting": dict(batch["setting"]), "seconds": batch["seconds"], "answers": answers}


def _line(batch: dict[str, Any]) -> str:
    return json.dumps(batch | {"answers": [answer._asdict() for answer in batch["answers"]]}) + "\n"
