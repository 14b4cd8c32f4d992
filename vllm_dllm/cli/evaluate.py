"""`vllm-dllm eval`: accuracy and speed of several settings, in one engine."""

import argparse
import hashlib
import json
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vllm_dllm.cli.answers import Generation
from vllm_dllm.cli.comparison.answer_log import AnswerLog, locked
from vllm_dllm.cli.comparison.results import (
    print_rows,
    results_in,
    rows_of,
    write_results,
    write_verdicts,
)
from vllm_dllm.cli.engine_flags import decoding_config_in
from vllm_dllm.cli.settings import Setting, label_of, parse_setting, parse_sweeps, usable_policies
from vllm_dllm.cli.start import started_engine
from vllm_dllm.cli.tasks.questions import Question, check_lengths, is_bundled, load_questions
from vllm_dllm.cli.tasks.review import print_samples, warn_of_doubts

BATCH = 128  # prompts between two saves


def run(args: argparse.Namespace) -> int:
    if args.seeds > 1 and args.temperature == 0:
        raise ValueError("--seeds needs a --temperature above 0: greedy answers do not vary.")
    if args.split and not is_bundled(args.task):
        raise ValueError("--split is for the bundled tasks. A file is used whole.")
    given = [parse_setting(text) for text in args.decoding or ()]
    given += parse_sweeps(args.sweep, not args.no_baseline)
    questions = load_questions(args, args.split or "test", answers_needed=True)
    generation = Generation.from_args(args)
    identity = _identity(args, questions, generation)

    with locked(args.out):
        log = AnswerLog(args.out / "answers.jsonl", identity)
        wanted = _wanted(given, log)
        if wanted and not any(_lacking(log, s, args.seeds * len(questions)) for s in wanted):
            print(f"Every answer is saved in {args.out}, so no engine starts.")
        else:
            _answer(args, given, questions, generation, log)
        _report(args, _wanted(given, log)[0], questions, identity, log)
    return 0


def _identity(
    args: argparse.Namespace, questions: list[Question], generation: Generation
) -> dict[str, Any]:
    """All that an answer depends on, beside its setting. Labels and `--match` are not part."""
    digest = hashlib.sha256(json.dumps([question.prompt for question in questions]).encode())
    return {
        "model": args.model,
        "prompts": digest.hexdigest(),
        "engine_flags": args.engine_flags,
        "decoding_config": decoding_config_in(args.engine_flags),
        "max_tokens": generation.max_tokens,
        "temperature": generation.temperature,
        "seed": generation.seed,
        "chat": generation.chat,
        "stop": list(generation.stop),
        "lora": generation.adapter.digest if generation.adapter else None,
    }


def _wanted(given: list[Setting], log: AnswerLog) -> list[Setting]:
    return [log.as_stored(s) for s in given or [{"decoding": name} for name in log.policies]]


def _lacking(log: AnswerLog, setting: Setting, count: int) -> int:
    return max(0, count - len(log.finished(setting)[0]))


def _answer(
    args: argparse.Namespace,
    given: list[Setting],
    questions: list[Question],
    generation: Generation,
    log: AnswerLog,
) -> None:
    prompts, count = [question.prompt for question in questions], args.seeds * len(questions)
    with started_engine(args, generation, given) as (llm, defaults):
        check_lengths(llm, questions, generation)
        generation.answer(llm, prompts[:1], {})  # start-up costs are no policy's
        log.prepare_to_add(usable_policies(defaults))
        wanted = _wanted(given, log)
        with tqdm(total=count * len(wanted), unit="prompt") as progress:
            for setting in map(log.as_stored, wanted):
                progress.set_description(label_of(setting))
                progress.update(count - _lacking(log, setting, count))
                while lacking := _lacking(log, setting, count):
                    done = count - lacking  # also the answer's own seed, counted from --seed
                    batch = prompts[done % len(prompts) :][:BATCH]
                    log.add(setting, *generation.answer(llm, batch, setting, done))
                    progress.update(len(batch))


def _report(
    args: argparse.Namespace,
    sampled: Setting,
    questions: list[Question],
    identity: dict[str, Any],
    log: AnswerLog,
) -> None:
    from vllm_dllm.cli.comparison.plot import save_plots  # matplotlib is slow to import

    results = results_in(log, questions)
    rows = rows_of(results, identity["max_tokens"])
    write_results(args.out, {"run": identity, "task": args.task, "match": args.match}, rows)
    write_verdicts(args.out, results)
    model = f"{args.model} with {args.lora.resolve().name}" if args.lora else args.model
    title = f"{model} on {Path(args.task).name}: {len(questions)} prompts"
    title += f" at temperature {args.temperature:g}" if args.temperature else ", greedy"
    save_plots([result.point for result in results], title, args.out)

    shown = next(result for result in results if result.point.setting == sampled)
    print()
    print_samples(shown.label, shown.judged, args.show)
    print_rows(results, rows)
    print(f"Wrote results.json, results.csv, plot.png, plot.svg and judged.jsonl to {args.out}.")
    warn_of_doubts([(result.label, result.judged) for result in results], identity["max_tokens"])
