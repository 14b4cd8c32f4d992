"""`vllm-dllm tune`: the fastest setting that stays within a loss of quality."""

import argparse
import json
import random
from typing import TYPE_CHECKING

from tqdm import tqdm

from vllm_dllm.decoding.presets import PRESET_VERSION
from vllm_dllm.frontend.settings import BASELINE, Setting, label_of, mode_of, usable_policies
from vllm_dllm.tools.cli.answers import Generation, Score
from vllm_dllm.tools.cli.measures import AGREEMENT, Measure
from vllm_dllm.tools.cli.start import started_engine
from vllm_dllm.tools.cli.task import grader_of, questions_of
from vllm_dllm.tools.cli.tasks.questions import Question, is_bundled
from vllm_dllm.tools.cli.tasks.review import (
    advice,
    notes_on,
    print_samples,
    scores_nothing,
    warn_of_doubts,
)
from vllm_dllm.tools.cli.tuning.trials import Trial, TrialLog
from vllm_dllm.tools.tables import print_table

if TYPE_CHECKING:
    from vllm_dllm.tools.cli.tuning.examiner import Examiner
    from vllm_dllm.tools.cli.tuning.spaces import Space

SHOWN_TRIALS = 10


def _split(args: argparse.Namespace) -> tuple[list[Question], list[Question]]:
    if is_bundled(args.task):
        return questions_of(args, "tune"), questions_of(args, "test")
    questions = list({str(question.prompt): question for question in questions_of(args)}.values())
    if len(questions) < 2:
        raise ValueError("Tuning needs at least two different prompts: half are held back.")
    random.Random(args.seed).shuffle(questions)
    return questions[::2], questions[1::2]


def _review_baseline(tuner: "Examiner", examiner: "Examiner", show: int, max_tokens: int) -> None:
    """Where the baseline scores nothing, any setting would be confirmed as losing nothing."""
    measure = tuner.baseline.measure
    for judged in (tuner.baseline_answers, examiner.baseline_answers):
        if scores_nothing(judged):
            print_samples(label_of(BASELINE), judged, show, measure)
            right = sum(each.value for each in judged)
            raise ValueError(
                f"The baseline has {right} of {len(judged)} answers right, so no loss of accuracy "
                f"could be measured. {advice(judged)}"
            )
    judged = tuner.baseline_answers + examiner.baseline_answers
    print_samples(label_of(BASELINE), judged, show, measure)
    warn_of_doubts([(label_of(BASELINE), judged)], max_tokens)


def _spaces(texts: list[str]) -> list["Space"]:
    from vllm_dllm.tools.cli.tuning.spaces import space_of  # it imports torch

    return list({space.label: space for space in map(space_of, texts)}.values())


def _others(score: Score) -> dict[str, str]:
    return {
        **({} if score.measure.is_share else {"repetition": f"{score.repetition:.1%}"}),
        "tokens per pass": f"{score.tokens_per_pass:.2f}",
        "rows per token": f"{score.rows_per_token:.1f}",
    }


def _print_best(trials: list[Trial], measure: Measure) -> None:
    """Those that could win come first, the fastest at the top. Then come the best."""
    scored = [(setting, score, fault) for setting, score, fault in trials if score]
    scored.sort(key=lambda t: (bool(t[2]), -t[1].total if t[2] else -t[1].speed))
    if shown := scored[:SHOWN_TRIALS]:
        print(f"The best {len(shown)} of {len(trials)} settings on the tuning prompts:\n")
        print_table(
            [
                {"decoding": label_of(setting), measure.heading: measure.shown(score.value)}
                | _others(score)
                | {"ruled out": fault or ""}
                for setting, score, fault in shown
            ]
        )
    if refusals := [trial.fault for trial in trials if trial.score is None]:
        print(f"The engine refused {len(refusals)} of the settings. The first: {refusals[0]}")


def _print_confirmed(results: list[tuple[Setting, Score, Score]], measure: Measure) -> None:
    """Each has a setting's scores on both halves. The baseline's come first."""
    _, tuned, base = results[0]
    print(f"Tuned on {tuned.prompts} prompts, and confirmed on {base.prompts} others.\n")
    print_table(
        [
            {
                "decoding": label_of(setting),
                f"{measure.heading}, tuned": measure.shown(tuned.value),
                f"{measure.heading}, confirmed": measure.shown(confirmed.value),
                **_others(confirmed),
                "speed-up": f"{confirmed.tokens_per_second / base.tokens_per_second:.2f}x",
            }
            for setting, tuned, confirmed in results
        ]
    )


def run(args: argparse.Namespace) -> int:
    (tuning, held_back), generation = _split(args), Generation.from_args(args)
    grader = grader_of(args, tuning + held_back, args.out.with_suffix(".likelihoods.jsonl"))
    measure = grader.measure
    max_loss = measure.usual_loss if args.max_loss is None else args.max_loss
    if measure == AGREEMENT:
        print("The task has no answers, so the measure is agreement with the baseline's text.")
    spaces, log = _spaces(args.policy) if args.policy else [], TrialLog(args, measure)
    with started_engine(args, generation, [space.first for space in spaces]) as (llm, defaults):
        # Only now, since Optuna and torch are slow to import.
        from vllm_dllm.tools.cli.tuning.examiner import Examiner
        from vllm_dllm.tools.cli.tuning.search import finalists, search
        from vllm_dllm.tools.cli.tuning.spaces import modes_of, spelled

        tuner, examiner = (Examiner(llm, q, generation, grader) for q in (tuning, held_back))
        _review_baseline(tuner, examiner, args.show, generation.max_tokens)
        log.add("search", Trial(BASELINE, tuner.baseline))
        log.add("confirmation", Trial(BASELINE, examiner.baseline))

        spaces = spaces or _spaces(usable_policies(defaults))
        modes = modes_of(defaults, generation.max_tokens)
        for space in spaces:
            free = {name: values for name, values in modes.items() if name not in space.options}
            print(f"Searching {space.label}" + f", and {spelled(free)}" * bool(free))
        trials = []
        searched = search(tuner, spaces, modes, args.trials, max_loss, args.seed)
        for trial in tqdm(searched, total=args.trials, unit="trial"):
            log.add("search", trial)
            trials.append(trial)
        _print_best(trials, measure)

        results, winner = [(BASELINE, tuner.baseline, examiner.baseline)], None
        for setting, score in finalists(trials):
            log.add("confirmation", trial := examiner.trial(setting, max_loss))
            if trial.score:
                results.append((setting, score, trial.score))
            if not trial.fault:
                winner = setting
                break

    _print_confirmed(results, measure)
    print(notes_on(held_back, measure))
    usual = mode_of(defaults.resolve(BASELINE, generation.max_tokens))
    print(f"Unless it says otherwise, a setting ran with {usual}. Every trial is in {log.path}.")
    if winner is None:
        print(
            f"No setting stayed within {max_loss:g} {measure.unit}. Raise --trials or --max-loss."
        )
        return 1
    # The preset must also hold what the engine's own flags added to the winner.
    values = defaults.resolve(winner, generation.max_tokens)
    inherited = {key: values[key] for key in defaults.server if key in values}
    preset = {"version": PRESET_VERSION, **inherited, **winner}
    args.out.write_text(json.dumps(preset, indent=2) + "\n")
    print(f"Wrote {args.out}. Use it with: vllm serve MODEL --decoding-config {args.out}")
    if ".py:" in winner["decoding"]:
        print("A server loads no policy by its file. Install it, and put its name in the preset.")
    return 0
