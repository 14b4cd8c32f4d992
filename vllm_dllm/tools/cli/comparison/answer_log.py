"""`answers.jsonl`: every answer that a folder's runs have got, from which all else is made."""

import fcntl
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from vllm_dllm.frontend.settings import Setting, canonical, policy_of
from vllm_dllm.tools.cli.answers import Answer
from vllm_dllm.tools.cli.comparison.setup import Setup
from vllm_dllm.tools.cli.comparison.sources import HUB_REVISION, Digests, Sources
from vllm_dllm.tools.cli.engine_flags import revision_in

# Version 1 has one seed, and lacks `policies` and the run's `stop` and `lora`. Up to version 2,
# a batch has only a setting, seconds and answers.
VERSION = 3
_MEANINGS = {
    "prompts": (
        "set of prompts (--task, --prompts, --seed, --template, --system, --shots, --blanks or "
        "--passage-tokens)"
    ),
    "chat": "--no-chat",
    "engine_flags": "set of flags for vLLM",
    "lora": "adapter",
}
# Stored digests of the toys from before their chat templates printed tools, which no task has.
_SAME_CHECKPOINT = {
    "2ae4d3033870ab8938e95fa5e4ca6206eea30c0dfb63ab04bf06ad0f8fb4d8bb": (
        "27802f843340b66628eba1aa9470e0aef2c34bb5c4c01ac1fdd1224a1f91466c"
    ),
    "53564f5370b1312c2f85cdb28b0bae7f445048087f53bf27e8c56fed8895d3e9": (
        "d93fcf67403b4a9cb37a9e0f6bad8139d84bfc703047e2144b2040b08d1c458e"
    ),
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
    A batch does not count if its sources have changed, or if its setting now resolves to other
    options. It is kept, for the day they change back.
    """

    def __init__(self, path: Path, run: dict[str, Any]) -> None:
        self._path, self._run = path, run
        self._batches: list[Batch] = []
        self.policies: list[str] = []  # those that the model took, when an engine last ran
        self._read(path, run)
        self.sources = Sources(run["model"], revision_in(run["engine_flags"]))
        self.adopted = self._adopt()
        # A source that has left this machine is taken to be as it last was.
        self._digests: Digests = {}
        for digests in [b.sources for b in self._batches] + list(map(self._now, self._batches)):
            self._digests |= digests
        # Only an engine can resolve a setting. Until one does, it means what it last meant.
        self._options = {str(b.setting): b.options for b in self._batches if b.options}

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
                self._batches[index] = batch._replace(sources=self._now(batch))
                adopted |= self._now(batch)
        if adopted:
            self.prepare_to_add(self.policies)
        return list(adopted)

    def _changed(self, batch: Batch) -> list[str]:
        digests = batch.sources | self._digests  # a batch of this run can name a new source
        changed = [name for name, was in batch.sources.items() if digests[name] != was]
        now, then = self._options.get(str(batch.setting), {}), batch.options or {}
        return changed + [f"default {key}" for key in then if now.get(key, then[key]) != then[key]]

    def resolved(self, setting: Setting, options: dict[str, Any]) -> None:
        """Say what an engine makes of `setting` today."""
        self._options[str(setting)] = options

    @property
    def _current(self) -> list[Batch]:
        return [batch for batch in self._batches if not self._changed(batch)]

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
    sources = {name: _SAME_CHECKPOINT.get(d, d) for name, d in dict(batch.sources).items()}
    if re.fullmatch("[0-9a-f]{40}", commit := batch.setup.get("model_revision") or ""):
        sources[HUB_REVISION] = commit  # an earlier release stored it only there
    return batch._replace(setting=dict(batch.setting), sources=sources, answers=answers)


def _line(batch: Batch) -> str:
    answers = [answer._asdict() for answer in batch.answers]
    return json.dumps(batch._asdict() | {"answers": answers}) + "\n"
