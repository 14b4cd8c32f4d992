"""`vllm-dllm eval`: accuracy and speed of several settings, in one engine."""

import argparse
import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vllm_dllm.cli.answers import Answer, Generation, Score
from vllm_dllm.cli.plot import plot_scores
from vllm_dllm.cli.questions import Question, check_lengths, load_questions
from vllm_dllm.cli.settings import Setting, checked_settings, parse_setting
from vllm_dllm.cli.tables import print_table
from vllm_dllm.offline.engine import defaults_of, parse_engine_flags, running_engine

VERSION = 1
BATCH = 128  # prompts between two saves


class AnswerLog:
    """A header line that identifies the run, then a line for each finished batch."""

    def __init__(self, path: Path, run: dict[str, Any]) -> None:
        self._path, header = path, {"version": VERSION, "run": run}
        # What follows the last newline was cut off by an interruption.
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            stored, *self._batches = [json.loads(line) for line in lines] or [header]
        except ValueError:
            raise ValueError(f"{path} is damaged. Delete it, or choose another --out.") from None
        if stored != header:
            other = [key for key in run if stored.get("run", {}).get(key) != run[key]]
            raise ValueError(
                f"{path} holds a run with another {', '.join(other) or 'format version'}. "
                "Choose another --out."
            )
        self._header, self._whole_bytes = header, sum(len(line) + 1 for line in lines)

    def finished(self, setting: Setting) -> tuple[list[Answer], float]:
        own = [batch for batch in self._batches if batch["setting"] == setting]
        answers = [Answer(**answer) for batch in own for answer in batch["answers"]]
        return answers, sum(batch["seconds"] for batch in own)

    def add(self, setting: Setting, answers: list[Answer], seconds: float) -> None:
        batch = {"setting": setting, "seconds": seconds, "answers": [a._asdict() for a in answers]}
        self._batches.append(batch)
        with self._path.open("ab") as file:
            file.truncate(self._whole_bytes)
            for record in [batch] if self._whole_bytes else [self._header, batch]:
                self._whole_bytes += file.write(json.dumps(record).encode() + b"\n")


def _score(
    llm: Any,
    questions: list[Question],
    generation: Generation,
    setting: Setting,
    log: AnswerLog,
    progress: tqdm,
) -> Score:
    done = len(log.finished(setting)[0])
    progress.update(done)
    for first in range(done, len(questions), BATCH):
        prompts = [question.prompt for question in questions[first : first + BATCH]]
        log.add(setting, *generation.answer(llm, prompts, setting, first))
        progress.update(len(prompts))
    answers, seconds = log.finished(setting)
    pairs = zip(questions, answers, strict=True)
    return Score.of(answers, sum(bool(q.accepts and q.accepts(a.text)) for q, a in pairs), seconds)


def run(args: argparse.Namespace) -> int:
    questions, generation = load_questions(args), Generation.from_args(args)
    if questions[0].accepts is None:
        raise ValueError(f"{args.task} has no answer field, so there is no accuracy to measure.")
    given = [parse_setting(text) for text in args.decoding or ()]
    engine_args = parse_engine_flags(args.engine_flags)
    digest = hashlib.sha256(json.dumps([question.prompt for question in questions]).encode())
    identity = {
        "model": args.model,
        "prompts": digest.hexdigest(),
        "engine_flags": args.engine_flags,
        "decoding_config": engine_args.get("additional_config", {}).get("decoding"),
        **asdict(generation),
    }
    args.out.mkdir(parents=True, exist_ok=True)
    log, scores = AnswerLog(args.out / "answers.jsonl", identity), {}
    with running_engine(args.model, **engine_args) as llm:
        settings = checked_settings(given, defaults_of(llm))
        check_lengths(llm, questions, generation)
        generation.answer(llm, [questions[0].prompt], {})  # start-up costs are no policy's
        with tqdm(total=len(settings) * len(questions), unit="prompt") as progress:
            for label, setting in settings.items():
                progress.set_description(label)
                scores[label] = _score(llm, questions, generation, setting, log, progress)

    figures = ("accuracy", "interval", "tokens_per_pass", "tokens_per_second")
    rows = [
        {"label": label, "setting": settings[label], **asdict(score)}
        | {name: getattr(score, name) for name in figures}
        for label, score in scores.items()
    ]
    results = {"version": VERSION, "run": identity, "task": args.task, "match": args.match}
    (args.out / "results.json").write_text(json.dumps(results | {"rows": rows}, indent=2) + "\n")
    plot_scores(scores, f"{args.model} on {Path(args.task).name}", args.out / "plot.png")
    print_table([_shown(label, score) for label, score in scores.items()])
    print("Tokens are those returned, the end token included. Every forward pass counts.")
    print(f"Wrote results.json, plot.png and answers.jsonl to {args.out}.")
    return 0


def _shown(label: str, score: Score) -> dict[str, str]:
    return {
        "decoding": label,
        "accuracy": f"{score.accuracy:.1%}",
        "95% interval": "{:.1%} to {:.1%}".format(*score.interval),
        "tokens per pass": f"{score.tokens_per_pass:.2f}",
        "tokens per second": f"{score.tokens_per_second:.0f}",
    }
