"""`vllm-dllm tune`: the setting with the fewest passes that stays within a loss of accuracy."""

import argparse
import json
import random

from vllm_dllm.cli.answers import Generation
from vllm_dllm.cli.settings import BASELINE, label_of, policy_of, usable_policies
from vllm_dllm.cli.start import started_engine
from vllm_dllm.cli.tables import print_table
from vllm_dllm.cli.tasks.judge import Judge
from vllm_dllm.cli.tasks.questions import Question, is_bundled, load_questions
from vllm_dllm.cli.tasks.review import advice, print_samples, scores_nothing, warn_of_doubts
from vllm_dllm.frontend.flags import PRESET_VERSION

FINALISTS = 3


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


def run(args: argparse.Namespace) -> int:
    (tuning, held_back), generation = _split(args), Generation.from_args(args)
    measure = "accuracy" if tuning[0].judge else "agreement"
    if measure == "agreement":
        print("The task has no answers, so the measure is agreement with the baseline's text.")
    asked = [{"decoding": name} for name in args.policy or ()]
    with started_engine(args, generation, asked) as (llm, defaults):
        from vllm_dllm.cli.search import search  # it imports Optuna and torch

        named = list(dict.fromkeys(map(policy_of, asked)))
        tuner, examiner = Judge(llm, tuning, generation), Judge(llm, held_back, generation)
        _review_baseline(tuner, examiner, args.show, generation.max_tokens)
        found = search(defaults, tuner, named or usable_policies(defaults), args)
        results, winner = [(BASELINE, tuner.baseline, examiner.baseline)], None
        for _, (setting, score) in zip(range(FINALISTS), found, strict=False):
            results.append((setting, score, confirmed := examiner.score(setting)))
            if examiner.loss(confirmed) <= args.max_loss:
                winner = setting
                break

    base = examiner.baseline
    print(f"Tuned on {len(tuning)} prompts, and confirmed on {len(held_back)} others.\n")
    print_table(
        [
            {
                "decoding": label_of(setting),
                f"{measure}, tuned": f"{tuned.accuracy:.1%}",
                f"{measure}, confirmed": f"{confirmed.accuracy:.1%}",
                "tokens per pass": f"{confirmed.tokens_per_pass:.2f}",
                "speed-up": f"{confirmed.tokens_per_second / base.tokens_per_second:.2f}x",
            }
            for setting, tuned, confirmed in results
        ]
    )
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
