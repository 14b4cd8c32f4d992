"""The search behind `vllm-dllm tune`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import optuna

from vllm_dllm.frontend.settings import Setting, label_of
from vllm_dllm.tools.cli.answers import Score
from vllm_dllm.tools.cli.tuning.examiner import Examiner
from vllm_dllm.tools.cli.tuning.spaces import Range, Space, Values, is_held, unread
from vllm_dllm.tools.cli.tuning.trials import Trial

Modes = Mapping[str, list[Any]]
_FINALISTS = 3
_REFRESH = "refresh_below"


def search(
    tuner: Examiner, spaces: Sequence[Space], modes: Modes, trials: int, max_loss: float, seed: int
) -> Iterator[Trial]:
    """Each space's first setting, then the best of those in each other mode, then Optuna's."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=2 * len(spaces))
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for index, space in enumerate(spaces):
        firsts = {f"{index}.{name}": value for name, value in space.first.items()}
        study.enqueue_trial({"space": index, **firsts, **{k: v[0] for k, v in modes.items()}})
    tried: dict[str, Trial] = {}
    for number in range(trials):
        if number == len(spaces) and any(trial.score for trial in tried.values()):
            best = study.best_params
            usual = {name: values[0] for name, values in modes.items()}
            for name in (name for name in modes if name in best):
                for value in modes[name][1:]:
                    study.enqueue_trial(usual | best | {name: value})
        setting = _suggest(asked := study.ask(), spaces, modes)
        if (label := label_of(setting)) not in tried:
            tried[label] = tuner.trial(setting, max_loss)
            yield tried[label]
        _, score, fault = tried[label]
        if score is None:
            study.tell(asked, state=optuna.trial.TrialState.FAIL)
        else:
            excess = max(0.0, tuner.loss(score) - max_loss)
            study.tell(asked, -excess if fault else score.speed)


def _suggest(trial: optuna.Trial, spaces: Sequence[Space], modes: Modes) -> Setting:
    index = trial.suggest_categorical("space", range(len(spaces)))
    policy, options = spaces[index]
    setting = {name: _value(trial, f"{index}.{name}", values) for name, values in options.items()}
    # Or settings that differ only in these would each cost a trial.
    for name in unread({"decoding": policy, **setting}):
        if not is_held(options[name]):
            del setting[name]
    # All spaces share these, so what one learns of a mode helps the others.
    mode: Setting = {}
    for name in (name for name in modes if name not in options):
        if name != _REFRESH or (mode | setting).get("cache") != "none":
            mode[name] = _value(trial, name, modes[name])
    changed = {name: value for name, value in mode.items() if value != modes[name][0]}
    return {"decoding": policy, **setting, **changed}


def _value(trial: optuna.Trial, key: str, values: Values) -> Any:
    if not isinstance(values, Range):
        return trial.suggest_categorical(key, values)
    low, high, _ = values
    is_wide = 0 < 100 * low <= high
    if isinstance(low, int) and isinstance(high, int):
        return trial.suggest_int(key, low, high, log=is_wide)
    rounded = float(f"{trial.suggest_float(key, low, high, log=is_wide):.3g}")
    return min(max(rounded, low), high)


def finalists(trials: Sequence[Trial]) -> list[tuple[Setting, Score]]:
    """The fastest, then slower ones to fall back on: better, or else much slower."""
    left = [(setting, score) for setting, score, fault in trials if score and not fault]
    left.sort(key=lambda found: -found[1].speed)
    chosen: list[tuple[Setting, Score]] = []
    index = 0
    while left and len(chosen) < _FINALISTS:
        chosen.append(left[index])
        left, total = left[index + 1 :], left[index][1].total
        index = next(
            (i for i, (_, score) in enumerate(left) if score.total > total), len(left) // 2
        )
    return chosen
