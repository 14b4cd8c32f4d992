"""The search behind `vllm-dllm tune`."""

import argparse
from collections.abc import Iterator, Mapping

import optuna
from tqdm import tqdm

from vllm_dllm.cli.answers import Score
from vllm_dllm.cli.settings import Setting
from vllm_dllm.cli.tasks.judge import Judge
from vllm_dllm.config.decoding import DecodingDefaults
from vllm_dllm.policies.options import Choice, Flag, Integer, Number, Option
from vllm_dllm.policies.registry import policy_class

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


def search(
    defaults: DecodingDefaults, judge: Judge, policies: list[str], args: argparse.Namespace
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
            defaults.resolve(setting)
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
