"""Put compiled programs in the place of a policy's plain ones, if they give the same results."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from vllm_dllm.kernels.launches import one_launch
from vllm_dllm.model_executor.compilation.inductor import compile_or_load
from vllm_dllm.model_executor.compilation.tracing import Trace, trace, windows_like
from vllm_dllm.model_executor.compilation.trial import Trial
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.launcher import GraphLauncher, Launch, ProgramName, Replay

Programs = dict[Hashable, Replay]  # one program, by the key of each launch that it serves


class PolicyCompiler:
    def __init__(
        self,
        denoiser: Denoiser,
        cache: Path | None,
        on_any_rank: Callable[[str | None], str | None] = lambda fault: fault,
    ) -> None:
        """Ranks must run the same code, so each acts on the faults of all."""
        assert isinstance(denoiser.launcher, GraphLauncher)
        self._denoiser, self._launcher = denoiser, denoiser.launcher
        self._cache, self._on_any_rank = cache, on_any_rank

    def compile(self, policy: str, settings: Sequence[Mapping[str, Any]]) -> dict[str, str]:
        """Compile the programs that requests with these options run. Returns why each of those
        that stay plain does."""
        faults, candidates = dict[str, str](), dict[str, Programs]()
        try:
            trial, fault = Trial(self._denoiser, settings), None
        except Exception as error:  # someone else's code, which must not stop the other policies
            fault = f"fails on made-up requests: {_briefly(error)}"
        if fault := self._on_any_rank(fault):
            return {f"the policy {policy}": fault}

        for name, launches in self._launches(policy, settings, trial.programs).items():
            try:
                programs, fault = self._compile(launches), None
            except Exception as error:  # a compiler can raise any kind
                fault = f"does not compile: {_briefly(error)}"
            if fault := self._on_any_rank(fault):
                faults[name] = fault
            else:
                candidates[name] = programs

        # Usually all are sound, which one run shows. If not, each is tried by itself.
        if self._adopt(
            {key: run for own in candidates.values() for key, run in own.items()}, trial
        ):
            for name, programs in candidates.items():
                if fault := self._adopt(programs, trial):
                    faults[name] = fault
        return faults

    def _launches(
        self, policy: str, settings: Sequence[Mapping[str, Any]], names: set[ProgramName | None]
    ) -> dict[str, list[Launch]]:
        """For each of `names`, an idle launch for every count of windows, the fewest first."""
        found: dict[str, list[Launch]] = {}
        for launch in self._denoiser.launches_to_capture({policy: settings}):
            if launch.name in names and launch.key not in self._launcher.compiled:
                found.setdefault(str(launch.name), []).insert(0, launch)
        return dict(sorted(found.items()))

    def _compile(self, launches: Sequence[Launch]) -> Programs:
        traced = trace_launch(self._launcher, launches[0])
        run = one_launch(partial(compile_or_load(traced, self._cache)))
        return {
            launch.key: partial(run, windows_like(len(launch.plan)), *traced.tables)
            for launch in launches
            if traced.serves(len(launch.plan))
        }

    def _adopt(self, programs: Programs, trial: Trial) -> str | None:
        """Keep `programs` if the trial goes as it did without them. Otherwise returns why not."""
        adopted = self._launcher.compiled
        self._launcher.compiled = adopted | programs
        try:
            fault = None if trial.goes_alike() else "gives other results than its plain twin"
        except Exception as error:  # generated code can raise any kind
            fault = f"fails when it is compiled: {_briefly(error)}"
        if fault := self._on_any_rank(fault):
            self._launcher.compiled = adopted
        return fault


def trace_launch(launcher: GraphLauncher, launch: Launch) -> Trace:
    count, size = launch.plan.shape
    return trace(lambda windows: launcher.run_at_cursor(launch.program, (windows, size)), count)


def _briefly(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
