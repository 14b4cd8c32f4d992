"""`vllm-dllm eval`: quality and speed of several settings, in one engine."""

import argparse
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from vllm_dllm.frontend.settings import (
    Setting,
    label_of,
    parse_setting,
    parse_sweeps,
    shortened,
    usable_policies,
)
from vllm_dllm.tools.cli.answers import Generation
from vllm_dllm.tools.cli.comparison.answer_log import AnswerLog, Batch, locked
from vllm_dllm.tools.cli.comparison.latex import write_latex
from vllm_dllm.tools.cli.comparison.names import Names
from vllm_dllm.tools.cli.comparison.output import (
    print_means,
    print_notes,
    table_of,
    write_results,
    write_verdicts,
)
from vllm_dllm.tools.cli.comparison.results import Against, mean_gains, results_in, row_of
from vllm_dllm.tools.cli.comparison.setup import differing, setup_of
from vllm_dllm.tools.cli.engine_flags import decoding_config_in
from vllm_dllm.tools.cli.start import started_engine
from vllm_dllm.tools.cli.task import grader_of, questions_of
from vllm_dllm.tools.cli.tasks.questions import Question, check_lengths, is_bundled, warn
from vllm_dllm.tools.cli.tasks.review import (
    Grader,
    notes_on,
    original_repetition,
    print_samples,
    warn_of_doubts,
)
from vllm_dllm.tools.tables import print_table

BATCH = 128  # prompts between two saves


class Asked(NamedTuple):
    given: list[Setting]
    baseline: list[Setting]  # the user's own

    def wanted(self, log: AnswerLog) -> list[Setting]:
        """With none given, every policy. Which those are is known once an engine has run."""
        settings = self.given or [{"decoding": name} for name in log.policies]
        return list(map(log.as_stored, settings and settings + self.baseline))


def run(args: argparse.Namespace) -> int:
    if args.seeds > 1 and args.temperature == 0:
        raise ValueError("--seeds needs a --temperature above 0: greedy answers do not vary.")
    if args.split and not is_bundled(args.task):
        raise ValueError("--split is for the bundled tasks. A file is used whole.")
    given = [parse_setting(text) for text in args.decoding or ()]
    given += parse_sweeps(args.sweep + args.mean, not (args.no_baseline or args.baseline))
    asked, names = Asked(given, parse_sweeps(args.baseline, False)), Names(args.name)
    questions = questions_of(args, args.split or "test", answers_needed=True)
    generation = Generation.from_args(args)
    identity = _identity(args, questions, generation)

    with locked(args.out):
        log = AnswerLog(args.out / "answers.jsonl", identity)
        grader = grader_of(args, questions, args.out / "likelihoods.jsonl")
        _tell_of_changes(log)
        wanted = asked.wanted(log)
        if wanted and not any(_lacking(log, s, args.seeds * len(questions)) for s in wanted):
            print(f"Every answer is saved in {args.out}, so no engine starts.")
        else:
            _answer(args, asked, questions, generation, log)
        _report(args, asked, names, questions, identity, log, grader)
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


def _lacking(log: AnswerLog, setting: Setting, count: int) -> int:
    return max(0, count - log.count(setting))


def _answer(
    args: argparse.Namespace,
    asked: Asked,
    questions: list[Question],
    generation: Generation,
    log: AnswerLog,
) -> None:
    prompts, count = [question.prompt for question in questions], args.seeds * len(questions)
    with started_engine(args, generation, asked.given + asked.baseline) as (llm, defaults):
        check_lengths(llm, questions, generation)
        generation.answer(llm, prompts[:1], {})  # start-up costs are no policy's
        log.prepare_to_add(usable_policies(defaults))
        wanted = asked.wanted(log)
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


def _title(args: argparse.Namespace, count: int) -> str:
    model = f"{args.model} with {args.lora.resolve().name}" if args.lora else args.model
    task = "" if args.task == "all" else f" on {Path(args.task).name}"
    title = f"{model}{task}: {count} {'passages' if args.blanks else 'prompts'}"
    title += f" at temperature {args.temperature:g}" if args.temperature else ", greedy"
    return title + (f", judged by {args.judge}" if args.judge else "")


def _report(
    args: argparse.Namespace,
    asked: Asked,
    names: Names,
    questions: list[Question],
    identity: dict[str, Any],
    log: AnswerLog,
    grader: Grader,
) -> None:
    from vllm_dllm.tools.cli.comparison.plot import Look, save_plots  # matplotlib is slow

    baseline = list(map(log.as_stored, asked.baseline))
    results, measure = results_in(log, questions, grader, baseline), grader.measure
    points = [result.point for result in results]
    against: Against = "threshold"
    if baseline:
        against = "curve" if sum(point.is_baseline for point in points) > 1 else "setting"
    rows = [row_of(result, identity["max_tokens"], against) for result in results]
    chosen = {text: list(map(log.as_stored, parse_sweeps([text], False))) for text in args.mean}
    means = mean_gains(points, chosen, against)
    about = {"run": identity, "task": args.task, "match": args.match, "mean_gains": means}
    about |= {"measure": measure.name, "unit": measure.unit, "judge": args.judge}
    about |= {"blanks": args.blanks, "original_repetition": original_repetition(questions)}
    write_results(args.out, about, rows)
    write_verdicts(args.out, results)
    title = _title(args, len(questions)) if args.title is None else args.title
    save_plots(points, Look(title, names, args.y_range, (args.x_range, args.time_range)), args.out)
    table = table_of(rows, measure, against)
    named = [{"decoding": names.of(shortened(point.setting))} for point in points]
    write_latex(args.out, [cells | name for cells, name in zip(table, named, strict=True)])

    shown = next(result for result in results if result.point.setting == asked.wanted(log)[0])
    print()
    print_samples(shown.label, shown.judged, args.show, measure)
    print_table(table)
    print(notes_on(questions, measure))
    print_notes(rows, against)
    print_means(means, measure, against)
    print(f"Wrote the results, the plots, table.tex and judged.jsonl to {args.out}.")
    for name in names.unused([point.setting for point in points]):
        warn(f"No setting in the table fits the --name {name!r}.")
    warn_of_doubts([(result.label, result.judged) for result in results], identity["max_tokens"])
    if fields := differing([result.setup for result in results]):
        warn(f"The rows differ in {', '.join(fields)}, so compare them with care.")
