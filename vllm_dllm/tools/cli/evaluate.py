"""`vllm-dllm eval`: quality and speed of several settings, in one engine."""

import argparse
import hashlib
import json
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vllm_dllm.frontend.settings import (
    Setting,
    expand,
    label_of,
    parse_setting,
    parse_sweeps,
    usable_policies,
)
from vllm_dllm.tools.cli.answers import Generation
from vllm_dllm.tools.cli.comparison.answer_log import AnswerLog, Batch, locked
from vllm_dllm.tools.cli.comparison.output import (
    print_means,
    print_rows,
    write_results,
    write_verdicts,
)
from vllm_dllm.tools.cli.comparison.results import mean_gains, results_in, row_of
from vllm_dllm.tools.cli.comparison.setup import differing, setup_of
from vllm_dllm.tools.cli.engine_flags import decoding_config_in
from vllm_dllm.tools.cli.start import started_engine
from vllm_dllm.tools.cli.task import grader_of, questions_of
from vllm_dllm.tools.cli.tasks.questions import Question, check_lengths, is_bundled, warn
from vllm_dllm.tools.cli.tasks.review import (
    Grader,
    original_repetition,
    print_samples,
    warn_of_doubts,
)

BATCH = 128  # prompts between two saves


def run(args: argparse.Namespace) -> int:
    if args.seeds > 1 and args.temperature == 0:
        raise ValueError("--seeds needs a --temperature above 0: greedy answers do not vary.")
    if args.split and not is_bundled(args.task):
        raise ValueError("--split is for the bundled tasks. A file is used whole.")
    given = [parse_setting(text) for text in args.decoding or ()]
    given += parse_sweeps(args.sweep + args.mean, not args.no_baseline)
    questions = questions_of(args, args.split or "test", answers_needed=True)
    generation = Generation.from_args(args)
    identity = _identity(args, questions, generation)

    with locked(args.out):
        log = AnswerLog(args.out / "answers.jsonl", identity)
        grader = grader_of(args, questions, args.out / "likelihoods.jsonl")
        _tell_of_changes(log)
        wanted = _wanted(given, log)
        if wanted and not any(_lacking(log, s, args.seeds * len(questions)) for s in wanted):
            print(f"Every answer is saved in {args.out}, so no engine starts.")
        else:
            _answer(args, given, questions, generation, log)
        _report(args, _wanted(given, log)[0], questions, identity, log, grader)
    return 0


def _identity(
    args: argparse.Namespace, questions: list[Question], generation: Generation
) -> dict[str, Any]:
    """All that an answer depends on, beside its setting. How it is scored is not part."""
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


def _tell_of_changes(log: AnswerLog) -> None:
    for setting, sources in log.outdated():
        print(
            f"The {' and the '.join(sources)} changed, so the saved answers of "
            f"{label_of(setting)} do not count. It runs again whenever it is asked for."
        )
    if log.adopted:
        warn(
            "An earlier release saved these answers, with no digest of the "
            f"{' or the '.join(log.adopted)}. If you have changed one since, choose another --out."
        )


def _wanted(given: list[Setting], log: AnswerLog) -> list[Setting]:
    return [log.as_stored(s) for s in given or [{"decoding": name} for name in log.policies]]


def _lacking(log: AnswerLog, setting: Setting, count: int) -> int:
    return max(0, count - log.count(setting))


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
                keys = defaults.with_plain_passes(setting)
                options = defaults.resolve(keys, generation.max_tokens)
                del options["report"]  # always on here, and no part of how it decodes
                log.resolved(setting, options)
                progress.update(count - _lacking(log, setting, count))
                sources = log.sources.of(options["decoding"])
                setup = setup_of(llm, options["decoding"], sources)
                while lacking := _lacking(log, setting, count):
                    done = count - lacking  # also the answer's own seed, counted from --seed
                    batch = prompts[done % len(prompts) :][:BATCH]
                    answers, seconds = generation.answer(llm, batch, setting, done)
                    log.add(Batch(setting, seconds, answers, sources, options, setup))
                    progress.update(len(batch))


def _report(
    args: argparse.Namespace,
    sampled: Setting,
    questions: list[Question],
    identity: dict[str, Any],
    log: AnswerLog,
    grader: Grader,
) -> None:
    from vllm_dllm.tools.cli.comparison.plot import save_plots  # matplotlib is slow to import

    results, measure = results_in(log, questions, grader), grader.measure
    points = [result.point for result in results]
    rows = [row_of(result, identity["max_tokens"]) for result in results]
    means = mean_gains(points, {text: list(map(log.as_stored, expand(text))) for text in args.mean})
    about = {"run": identity, "task": args.task, "match": args.match, "mean_gains": means}
    about |= {"measure": measure.name, "unit": measure.unit, "judge": args.judge}
    about |= {"blanks": args.blanks, "original_repetition": original_repetition(questions)}
    write_results(args.out, about, rows)
    write_verdicts(args.out, results)
    model = f"{args.model} with {args.lora.resolve().name}" if args.lora else args.model
    task = "" if args.task == "all" else f" on {Path(args.task).name}"
    title = f"{model}{task}: {len(questions)} {'passages' if args.blanks else 'prompts'}"
    title += f" at temperature {args.temperature:g}" if args.temperature else ", greedy"
    title += f", judged by {args.judge}" if args.judge else ""
    save_plots(points, title, args.out)

    shown = next(result for result in results if result.point.setting == sampled)
    print()
    print_samples(shown.label, shown.judged, args.show, measure)
    print_rows(results, rows, measure)
    print_means(means, measure)
    print(f"Wrote results.json, results.csv, plot.png, plot.svg and judged.jsonl to {args.out}.")
    warn_of_doubts([(result.label, result.judged) for result in results], identity["max_tokens"])
    if fields := differing([result.setup for result in results]):
        warn(f"The rows differ in {', '.join(fields)}, so compare them with care.")
