"""Before any request: build the denoiser, reach its peak memory, and capture its graphs."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from vllm import envs
from vllm.config import CompilationMode, VllmConfig
from vllm.logger import init_logger

from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.decoding.keys import MAX_BLOCK_LENGTH
from vllm_dllm.kernels.switches import enabled
from vllm_dllm.model_executor.compilation.policies import PolicyCompiler
from vllm_dllm.model_executor.ranks import on_any_rank
from vllm_dllm.model_executor.recorder import NotCapturable
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.launcher import GraphLauncher, Launch, Launcher, Record
from vllm_dllm.model_executor.step.policy_programs import Embeddings
from vllm_dllm.policies.registry import BUILT_IN, policy_names

logger = init_logger("vllm.dllm")

_CANVAS_WIDTHS = (32, 128, 512, MAX_BLOCK_LENGTH)
# An option can size a tensor or a loop. The profile takes it as far as this.
_LARGEST_PROFILED_OPTION = 256
Settings = list[Mapping[str, Any]]


class StepBuilder:
    def __init__(
        self,
        config: VllmConfig,
        defaults: DecodingDefaults,
        model: Any,
        embeddings: Embeddings,
        graphs: bool,
    ) -> None:
        self.failed: dict[str, str] = {}
        """The error of each offered policy that cannot run. Its requests are refused."""
        self.settings: dict[str, Settings] = {}
        """For each policy, its options under the server's defaults and under each alias."""
        self.unsuited: dict[str, Settings] = {}
        """The same for a policy that accepts none of them. A request may bring options that it
        does accept, so it gets its tables and its memory, but no graph."""
        for served in (defaults, *defaults.aliases.values()):
            for name in served.operator["policies"] or policy_names():
                self._note_settings(served, name)
        self.unsuited = {k: v for k, v in self.unsuited.items() if k not in self.settings}
        widths = [values["sub_block"] for every in self.settings.values() for values in every]
        if defaults.model.bidirectional:
            widths += _CANVAS_WIDTHS
        else:
            widths.append(defaults.resolve({})["block_length"])
        requests, rows = config.scheduler_config.max_num_seqs, len(embeddings.inputs) - 1
        device = embeddings.inputs.device
        self.denoiser = Denoiser(
            defaults.model,
            embeddings,
            model.compute_logits,
            GraphLauncher(device) if graphs or device.type != "cpu" else Launcher(),
            Buckets.for_graphs(requests, rows, widths) if graphs else Buckets(requests),
            context=config.model_config.max_model_len,
            width=max(widths),
            tracing=defaults.operator["trace"],
        )
        self._eager: set[str] = set()  # the policies that no graph can hold
        for name, settings in (self.settings | self.unsuited).items():
            self._load(name, settings[0])
        self.uncompiled: dict[str, str] = {}
        """Why each program that should have been compiled runs as it is written."""
        if graphs and compiles_policies(config, device):
            self._compile()

    def _note_settings(self, served: DecodingDefaults, name: str) -> None:
        """Every offered policy ends up prepared or refused, so no request builds anything."""
        try:
            values = served.unchecked({"decoding": name})
            policy = served.policy(values)
            try:
                policy.check(values)
            except ValueError:
                # One of ours refuses its defaults only if no request to this model can have it.
                if name not in BUILT_IN:
                    self.unsuited.setdefault(name, []).append(values)
            else:
                self.settings.setdefault(name, []).append(values)
        except Exception as error:  # someone else's code
            self.failed[name] = repr(error)
            logger.exception("The policy %s cannot be loaded.", name)

    def _load(self, name: str, values: Mapping[str, Any]) -> None:
        if name in BUILT_IN:
            self.denoiser.add_policy(name)
            return
        try:
            self.denoiser.add_policy(name)
            self.denoiser.check_seeded(values)
            self.denoiser.check_capturable(values)
        except NotCapturable as reason:
            self._eager.add(name)
            logger.warning("The policy %s %s, so it runs outside CUDA graphs.", name, reason)
        except Exception as error:  # someone else's code, which must not stop the other policies
            self.settings.pop(name, None)
            self.unsuited.pop(name, None)
            self.failed[name] = repr(error)
            logger.exception("The policy %s failed on an empty batch, and is not prepared.", name)

    @property
    def _capturable(self) -> dict[str, Settings]:
        return {name: self.settings[name] for name in sorted(self.settings.keys() - self._eager)}

    def _compile(self) -> None:
        logger.info("Compiling the policies. At the first start, this takes a few minutes.")
        started, folder = time.perf_counter(), Path(envs.VLLM_CACHE_ROOT, "dllm_compile_cache")
        cache = None if envs.VLLM_DISABLE_COMPILE_CACHE else folder
        compiler = PolicyCompiler(self.denoiser, cache, on_any_rank)
        for name, settings in self._capturable.items():
            self.uncompiled |= compiler.compile(name, settings)
        for program, reason in self.uncompiled.items():
            logger.warning("Running %s without compiling it, since it %s.", program, reason)
        logger.info("Compiled the policies in %.0f seconds.", time.perf_counter() - started)

    def profile(self) -> None:
        """Run the head and every policy at their worst, before the KV cache is sized."""
        denoiser, buckets = self.denoiser, self.denoiser.buckets
        self._run(denoiser.head.largest_launches())
        for name, settings in (self.settings | self.unsuited).items():
            costliest = denoiser.runner(name).every_branch(settings[0], _LARGEST_PROFILED_OPTION)
            # A narrow block gives the most windows in one run, and a wide one the largest.
            for width in {min(16, denoiser.width), denoiser.width}:
                for count in {buckets.most_members(width, chained) for chained in (False, True)}:
                    self._run(denoiser.runner(name).idle_launches(count, width, costliest))

    def _run(self, launches: Iterable[Launch]) -> None:
        for launch in launches:
            self.denoiser.launcher.run_all([launch._replace(key=None)])

    def capture(self, inputs: Iterable[Launch], record: Record) -> None:
        launcher = self.denoiser.launcher
        assert isinstance(launcher, GraphLauncher)
        for launch in (*inputs, *self.denoiser.launches_to_capture(self._capturable)):
            launcher.capture(launch, record)
        for launch in self.denoiser.head.launches_to_capture():
            launcher.capture(launch, record)
        if self.denoiser.conditioning:
            for launch in self.denoiser.conditioning.launches_to_capture():
                launcher.capture(launch, record)


def compiles_policies(config: VllmConfig, device: torch.device) -> bool:
    """A CPU would need a C++ compiler, and its policies take little of its time."""
    is_wanted = enabled("compile") and config.compilation_config.mode != CompilationMode.NONE
    return is_wanted and device.type != "cpu"
