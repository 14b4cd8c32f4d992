"""Before any request: build the denoiser, reach its peak memory, and capture its graphs."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger

from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.decoding.keys import MAX_BLOCK_LENGTH
from vllm_dllm.model_executor.recorder import NotCapturable
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.groups import NEXT_TOKEN
from vllm_dllm.model_executor.step.launcher import GraphLauncher, Launch, Launcher, Record
from vllm_dllm.model_executor.step.policy_runner import Embeddings
from vllm_dllm.policies.registry import BUILT_IN, UnloadablePolicy, policy_names

logger = init_logger("vllm.dllm")

_CANVAS_WIDTHS = (8, 32, 128, 512, MAX_BLOCK_LENGTH)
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
        self.settings = _served_settings(defaults)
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
        self.failed: dict[str, str] = {}
        """The error of each outside policy that cannot run. Its requests are refused."""
        for name in list(self.settings):
            self._load(name)

    def _load(self, name: str) -> None:
        if name in BUILT_IN:
            self.denoiser.runner(name)
            return
        try:
            self.denoiser.check_capturable(self.settings[name][0])
        except NotCapturable as reason:
            self._eager.add(name)
            logger.warning("The policy %s %s, so it runs outside CUDA graphs.", name, reason)
        except Exception as error:  # someone else's code, which must not stop the other policies
            del self.settings[name]
            self.failed[name] = repr(error)
            logger.exception("The policy %s failed on an empty batch, and is not prepared.", name)

    def profile(self) -> None:
        """Run the head and every policy at their worst, before the KV cache is sized."""
        denoiser, buckets = self.denoiser, self.denoiser.buckets
        self._run(denoiser.head.largest_launches())
        for name, settings in self.settings.items():
            costliest = denoiser.runner(name).costliest_settings(settings[0])
            # A narrow block gives the most windows in one run, and a wide one the largest.
            for width in {min(16, denoiser.width), denoiser.width}:
                for count in {buckets.most_members(width, chained) for chained in (False, True)}:
                    self._run(denoiser.idle_launches(name, count, width, costliest))

    def _run(self, launches: Iterable[Launch]) -> None:
        for launch in launches:
            self.denoiser.launcher.run_all([launch._replace(key=None)])

    def capture(self, inputs: Iterable[Launch], record: Record) -> None:
        launcher = self.denoiser.launcher
        assert isinstance(launcher, GraphLauncher)
        for launch in (*inputs, *self._policy_launches()):
            launcher.capture(launch, record)
        for launch in self.denoiser.head.launches_to_capture():
            launcher.capture(launch, record)

    def _policy_launches(self) -> Iterator[Launch]:
        denoiser = self.denoiser
        for count, width in denoiser.buckets.group_shapes():
            for name in sorted(self.settings.keys() - self._eager):
                yield from denoiser.idle_launches(name, count, width, self.settings[name], True)
        if not denoiser.model.bidirectional:
            runner = denoiser.runners[NEXT_TOKEN]
            for count, width in runner.buckets.group_shapes():
                yield from runner.idle_launches(count, width, [{}], True)


def _served_settings(defaults: DecodingDefaults) -> dict[str, Settings]:
    """For each policy on offer, its options under the server's defaults and under each alias."""
    settings: dict[str, Settings] = {}
    for served in (defaults, *defaults.aliases.values()):
        for name in served.operator["policies"] or policy_names():
            try:
                values = served.resolve({"decoding": name})
            except Exception as error:
                unsuited = isinstance(error, ValueError) and not isinstance(error, UnloadablePolicy)
                if not unsuited:
                    logger.exception("The policy %s cannot be loaded.", name)
                continue
            settings.setdefault(name, []).append(values)
    return settings
