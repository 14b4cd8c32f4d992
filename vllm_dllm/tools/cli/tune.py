"""`vllm-dllm tune`: the fastest setting that stays within a loss of accuracy."""

import argparse
import json
import random
from typing import TYPE_CHECKING

from tqdm import tqdm

from vllm_dllm.decoding.presets import PRESET_VERSION
from vllm_dllm.frontend.settings import BASELINE, Setting, label_of, mode_of, usable_policies
from vllm_dllm.tools.cli.answers import Generation, Score
from vllm_dllm.tools.cli.start import started_engine
from vllm_dllm.tools.cli.tasks.judge import Judge
from vllm_dllm.tools.cli.tasks.questions import Question, is_bundled, load_questions
from vllm_dllm.tools.cli.tasks.review import advice, print_samples, scores_nothing, warn_of_doubts
from vllm_dllm.tools.cli.tuning.trials import Trial, TrialLog
from vllm_dllm.tools.tables import print_table

if TYPE_CHECKING:
    from vllm_dllm.tools.cli.tuning.spaces import Space

SHOWN_TRIALS = 10


def _split(args: argparse.Namespace) -> tuple[list[Question], list[Question]]:
    if is_bundled(args.task):
        return load_questions(args, "tune"), load_questions(args, "test")
    questions = list({str(question.prompt): question for question in load_questions(args)}.values())
    if len(questions) < 2:
        raise ValueError("Tuning needs at least two different prompts: half are held back.")
    random.Random(args.seed).shuffle(questions)
    return questions[::2], questions[1::2]


def _review_baseline(tuner: Judge, examiner: Judge, show: int, max_tokens: int) -> None:
    """Where the baseline scores nothing, any setting would be confirmed as losing nothing."""
    for judged in (tuner.baseline_answers, examiner.baseline_answers):
        if scores_nothing(judged):
            print_samples(label_of(BASELINE), judged, show)
            right = sum(each.verdict.right for each in judged)
            raise ValueError(
                f"The baseline has {right} of {len(judged)} answers right, so no loss of accuracy "
                f"could be measured. {advice(judged)}"
            )
    judged = tuner.baseline_answers + examiner.baseline_answers
    print_samples(label_of(BASELINE), judged, show)
    warn_of_doubts([(label_of(BASELINE), judged)], max_tokens)


def _spaces(texts: list[str]) -> list["Space"]:
    from vllm_dllm.tools.cli.tuning.spaces import space_of  # it imports torch

    return list({space.label: space for space in map(space_of, texts)}.values())


def _speeds(score: Score) -> dict[str, str]:
    return {
        "tokens per pass": f"{score.tokens_per_pass:.2f}",
        "rows per token": f"{score.rows_per_token:.1f}",
    }


def _print_best(trials: list[Trial], measure: str) -> None:
    """Those that could win come first, the fastest at the top. Then come the most accurate."""
    scored = [(setting, score, fault) for setting, score, fault in trials if score]
    scored.sort(key=lambda t: (bool(t[2]), -t[1].right if t[2] else -t[1].speed))
    if shown := scored[:SHOWN_TRIALS]:
        print(f"The best {len(shown)} of {len(trials)} settings on the tuning prompts:\n")
        print_table(
            [
                {"decoding": label_of(setting), measure: f"{score.accuracy:.1%}"}
                | _speeds(score)
                | {"ruled out": fault or ""}
                for setting, score, fault in shown
            ]
        )
    if refusals := [trial.fault for trial in trials if trial.score is None]:
        print(f"The engine refused {len(refusals)} of the settings. The first: {refusals[0]}")


def _print_confirmed(results: list[tuple[Setting, Score, Score]], measure: str) -> None:
    """Each has a setting's scores on both halves. The baseline's come first."""
    _, tuned, base = results[0]
    print(f"Tuned on {tuned.prompts} prompts, and confirmed on {base.prompts} others.\n")
    print_table(
        [
            {
                "decoding": label_of(setting),
                f"{measure}, tuned": f"{tuned.accuracy:.1%}",
                f"{measure}, confirmed": f"{confirmed.accuracy:.1%}",
                **_speeds(confirmed),
                "speed-up": f"{confirmed.tokens_per_second / base.tokens_per_second:.2f}x",
            }
            for setting, tuned, confirmed in results
        ]
    )


def run(args: argparse.Namespace) -> int:
    (tuning, held_back), generation = _split(args), Generation.from_args(args)
    measure = "accuracy" if tuning[0].judge else "agreement"
    if measure == "agreement":
        print("The task has no answers, so the measure is agreement with the baseline's text.")
    spaces, log = _spaces(args.policy) if args.policy else [], TrialLog(args)
    with started_engine(args, generation, [space.first for space in spaces]) as (llm, defaults):
        # Only now, since Optuna and torch are slow to import.
        from vllm_dllm.tools.cli.tuning.search import finalists, loss_fault, search
        from vllm_dllm.tools.cli.tuning.spaces import modes_of, spelled

        tuner, examiner = Judge(llm, tuning, generation), Judge(llm, held_back, generation)
        _review_baseline(tuner, examiner, args.show, generation.max_tokens)
        log.add("search", Trial(BASELINE, tuner.baseline))
        log.add("confirmation", Trial(BASELINE, examiner.baseline))

        spaces = spaces or _spaces(usable_policies(defaults))
        modes = modes_of(defaults, generation.max_tokens)
        for space in spaces:
            free = {name: values for name, values in modes.items() if name not in space.options}
            print(f"Searching {space.label}" + f", and {spelled(free)}" * bool(free))
        trials = []
        for trial in tqdm(search(tuner, spaces, modes, args), total=args.trials, unit="trial"):
            log.add("search", trial)
            trials.append(trial)
        _print_best(trials, measure)

        results, winner = [(BASELINE, tuner.baseline, examiner.baseline)], None
        for setting, score in finalists(trials):
            results.append((setting, score, confirmed := examiner.score(setting)))
            fault = loss_fault(examiner, confirmed, args.max_loss)
            log.add("confirmation", Trial(setting, confirmed, fault))
            if not fault:
                winner = setting
                break

    _print_confirmed(results, measure)
    usual = mode_of(defaults.resolve(BASELINE, generation.max_tokens))
    print(f"Unless it says otherwise, a setting ran with {usual}. Every trial is in {log.path}.")
    if winner is None:
        print(f"No setting stayed within {args.max_loss:g} points. Raise --trials or --max-loss.")
        return 1
    # The preset must also hold what the engine's own flags added to the winner.
    values = defaults.resolve(winner, generation.max_tokens)
    inherited = {key: values[key] for key in defaults.server if key in values}
    preset = {"version": PRESET_VERSION, **inherited, **winner}
    args.out.write_text(json.dumps(preset, indent=2) + "\n")
    print(f"Wrote {args.out}. Use it with: vllm serve MODEL --decoding-config {args.out}")
    return 0
