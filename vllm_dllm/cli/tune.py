"""`vllm-dllm tune`: the setting with the fewest passes that stays within a loss of accuracy."""

import argparse
import json
import random
from collections.abc import Iterator, Mapping
from typing import Any

import optuna
from tqdm import tqdm

from vllm_dllm.cli.answers import Generation, Score
from vllm_dllm.cli.questions import Question, check_lengths, is_bundled, load_questions
from vllm_dllm.cli.settings import BASELINE, Setting, label_of, usable_policies
from vllm_dllm.cli.tables import print_table
from vllm_dllm.frontend.flags import PRESET_VERSION
from vllm_dllm.offline.engine import defaults_of, parse_engine_flags, running_engine
from vllm_dllm.policies.options import Choice, Flag, Integer, Number, Option
from vllm_dllm.policies.registry import policy_class

FINALISTS = 3
_THRESHOLD = Number(0.9, 0.5, 0.99)
# The options that trade accuracy for speed, in the ranges where they matter.
SPACES: dict[str, Mapping[str, Option]] = {
    "fixed": {"tokens_per_step": Integer(2, 1, 8)},
    "threshold": {"threshold": _THRESHOLD},
    "asrd": {
        "threshold": Number(0.8, 0.3, 0.99),
        "window": Integer(2, 2, 4),
        "guidance": Number(0.1, 0, 0.5),
        "probe": Number(0.2, 0, 1),
        "streak_from": Choice("commit", "mask"),
        "final_check": Flag(False),
    },
    "dico": {
        "seeds": Integer(4, 1, 10),
        "seed_threshold": Number(0.3, 0.2, 0.99),
        "density": Number(0.6, 0.1, 0.95),
        "sure_threshold": Number(0.98, 0.7, 1),
        "logit_margin": Number(3, 1, 6),
    },
    "s2d2": {
        "threshold": _THRESHOLD,
        "router": Choice("score", "min_span", "always"),
        "min_span": Integer(4, 2, 16),
        "score": Choice("dynamic", "static"),
        "cost": Number(1, 0, 4),
    },
}


def _space(policy: str) -> Mapping[str, Option]:
    """An outside policy is searched around its own defaults."""
    if policy in SPACES:
        return SPACES[policy]
    space = dict(policy_class(policy).options)
    for name, option in space.items():
        if isinstance(option, Number | Integer):
            reach = 3 * abs(option.default) or 1
            low, high = max(option.low, -reach), min(option.high, option.default + reach)
            space[name] = type(option)(option.default, low, high)  # type: ignore[arg-type]
    return space


def _suggest(trial: optuna.Trial, policies: list[str]) -> Setting:
    policy = trial.suggest_categorical("decoding", policies)
    setting: Setting = {"decoding": policy}
    for name, option in _space(policy).items():
        key = f"{policy}.{name}"
        if isinstance(option, Number):
            setting[name] = round(trial.suggest_float(key, option.low, option.high), 3)
        elif isinstance(option, Integer):
            setting[name] = trial.suggest_int(key, option.low, option.high)
        else:
            names = option.names if isinstance(option, Choice) else (False, True)
            setting[name] = trial.suggest_categorical(key, names)
    return setting


class Judge:
    """Scores settings on a set of questions: by their answers, or else by the baseline's."""

    def __init__(self, llm: Any, questions: list[Question], generation: Generation) -> None:
        check_lengths(llm, questions, generation)
        self._llm, self._generation = llm, generation
        self._prompts = [question.prompt for question in questions]
        answers, seconds = generation.answer(llm, self._prompts, BASELINE)
        pairs = list(zip(questions, answers, strict=True))
        self._tests = [q.accepts or a.text.__eq__ for q, a in pairs]
        self.baseline = self._score(answers, seconds)

    def score(self, setting: Setting) -> Score:
        return self._score(*self._generation.answer(self._llm, self._prompts, setting))

    def _score(self, answers: Any, seconds: float) -> Score:
        right = sum(test(a.text) for test, a in zip(self._tests, answers, strict=True))
        return Score.of(answers, right, seconds)

    def loss(self, score: Score) -> float:
        """In points."""
        return 100 * (self.baseline.right - score.right) / score.prompts


def _search(
    llm: Any, judge: Judge, policies: list[str], args: argparse.Namespace
) -> Iterator[tuple[Setting, Score]]:
    """Yields the best setting, then slower and more accurate ones to fall back on."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=args.seed % 2**32, n_startup_trials=2 * len(policies))
    study, within = optuna.create_study(direction="maximize", sampler=sampler), []
    for policy in policies:
        usual = {f"{policy}.{name}": option.default for name, option in _space(policy).items()}
        study.enqueue_trial({"decoding": policy, **usual})
    for _ in tqdm(range(args.trials), unit="trial"):
        setting = _suggest(trial := study.ask(), policies)
        try:
            defaults_of(llm).resolve(setting)
        except ValueError:
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
            continue
        score = judge.score(setting)
        excess = judge.loss(score) - args.max_loss
        study.tell(trial, -excess if excess > 0 else score.tokens_per_pass)
        within += [(setting, score)] * (excess <= 0)
    best = -1
    for setting, score in sorted(within, key=lambda found: -found[1].tokens_per_pass):
        if score.right > best:
            best = score.right
            yield setting, score


def _split(args: argparse.Namespace) -> tuple[list[Question], list[Question]]:
    if is_bundled(args.task):
        return load_questions(args, "tune"), load_questions(args, "test")
    questions = list({question.prompt: question for question in load_questions(args)}.values())
    if len(questions) < 2:
        raise ValueError("Tuning needs at least two different prompts: half are held back.")
    random.Random(args.seed).shuffle(questions)
    return questions[::2], questions[1::2]


def run(args: argparse.Namespace) -> int:
    (tuning, held_back), generation = _split(args), Generation.from_args(args)
    measure = "accuracy" if tuning[0].accepts else "agreement"
    engine_args = parse_engine_flags(args.engine_flags)
    with running_engine(args.model, **engine_args) as llm:
        defaults = defaults_of(llm)
        named = [defaults.resolve({"decoding": name})["decoding"] for name in args.policy or ()]
        tuner, examiner = Judge(llm, tuning, generation), Judge(llm, held_back, generation)
        found = _search(llm, tuner, list(dict.fromkeys(named)) or usable_policies(defaults), args)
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
