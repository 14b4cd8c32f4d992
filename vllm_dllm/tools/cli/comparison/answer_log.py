"""`answers.jsonl`: every answer that a folder's runs have got, from which all else is made."""

import fcntl
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from vllm_dllm.tools.cli.answers import Answer
from vllm_dllm.tools.cli.comparison.setup import Setup
from vllm_dllm.tools.cli.comparison.sources import Digests, Sources, is_shipped
from vllm_dllm.tools.cli.settings import Setting, canonical, policy_of

# Version 1 has one seed, and lacks `policies` and the run's `stop` and `lora`. Up to version 2,
# a batch has only a setting, seconds and answers, and so is never outdated.
VERSION = 3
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


class Batch(NamedTuple):
    setting: Setting
    seconds: float
    answers: list[Answer]
    sources: Digests = {}
    options: dict[str, Any] | None = None  # all that the setting resolved to
    setup: Setup = {}


class AnswerLog:
    """A header line that identifies the run, then a line for each finished batch.

    A setting's answers go through the prompts in order, and start again for each further seed.
    A batch whose sources have changed does not count. It is kept, for the day they change back.
    """

    def __init__(self, path: Path, run: dict[str, Any]) -> None:
        self._path, self._run = path, run
        self._batches: list[Batch] = []
        self.policies: list[str] = []  # those that the model took, when an engine last ran
        self._read(path, run)
        self.sources = Sources(run["model"])
        self.adopted = self._adopt()
        # A source that has left this machine is taken to be as it last was.
        self._digests: Digests = {}
        for digests in [b.sources for b in self._batches] + list(map(self._now, self._batches)):
            self._digests |= digests

    def _read(self, path: Path, run: dict[str, Any]) -> None:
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

    def _now(self, batch: Batch) -> Digests:
        keys = batch.options or (self._run["decoding_config"] or {}) | batch.setting
        return self.sources.of(policy_of(keys))

    def _adopt(self) -> list[str]:
        """Give an earlier release's batches today's digests, so that the next edit is noticed."""
        adopted: Digests = {}
        for index, batch in enumerate(self._batches):
            if batch.options is None and not batch.sources:
                own = {name: d for name, d in self._now(batch).items() if not is_shipped(name)}
                self._batches[index] = batch._replace(sources=own)
                adopted |= own
        if adopted:
            self.prepare_to_add(self.policies)
        return list(adopted)

    def _changed(self, batch: Batch) -> list[str]:
        return [name for name, was in batch.sources.items() if self._digests.get(name, was) != was]

    @property
    def _current(self) -> list[Batch]:
        return [batch for batch in self._batches if all(map(is_shipped, self._changed(batch)))]

    @property
    def changed_shipped_sources(self) -> list[str]:
        return sorted({name for batch in self._current for name in self._changed(batch)})

    def outdated(self) -> list[tuple[Setting, list[str]]]:
        """The settings whose every answer is outdated, each with the sources that changed."""
        current = list(map(canonical, self.settings))
        last = {str(b.setting): b for b in self._batches if canonical(b.setting) not in current}
        return [(batch.setting, self._changed(batch)) for batch in last.values()]

    @property
    def settings(self) -> list[Setting]:
        unique: list[Setting] = []
        for batch in self._current:
            if batch.setting not in unique:
                unique.append(batch.setting)
        return unique

    def as_stored(self, setting: Setting) -> Setting:
        """The spelling under which the log has this setting, if it does."""
        alike = (stored for stored in self.settings if canonical(stored) == canonical(setting))
        return setting if setting in self.settings else next(alike, setting)

    def count(self, setting: Setting) -> int:
        return sum(len(batch.answers) for batch in self._current if batch.setting == setting)

    def finished(self, setting: Setting, most: int) -> list[Batch]:
        """Those with the first `most` answers. No batch spans two seeds."""
        batches = []
        for batch in self._current:
            if batch.setting == setting and most > 0:
                batches.append(batch)
                most -= len(batch.answers)
        return batches

    def add(self, batch: Batch) -> None:
        self._batches.append(batch)
        with self._path.open("a") as file:
            file.write(_line(batch))

    def prepare_to_add(self, policies: list[str]) -> None:
        """Write the file afresh: in the current version, and without a line that was cut off."""
        self.policies = policies
        header = {"version": VERSION, "run": self._run, "policies": policies}
        with replacing(self._path) as path:
            path.write_text(json.dumps(header) + "\n" + "".join(map(_line, self._batches)))


def _parsed(line: dict[str, Any]) -> Batch:
    batch = Batch(**line)
    answers = [Answer(**answer) for answer in line["answers"]]
    return batch._replace(setting=dict(batch.setting), sources=dict(batch.sources), answers=answers)


def _line(batch: Batch) -> str:
    answers = [answer._asdict() for answer in batch.answers]
    return json.dumps(batch._asdict() | {"answers": answers}) + "\n"
