"""vLLM's model runner, with a step of its own for real requests.

vLLM's step prepares its inputs on the GPU, and samples one token for each request. Ours is planned
on the CPU. Loading, the KV cache, LoRA and the backbone's graphs stay vLLM's.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from vllm.compilation.cudagraph_pool import capture_pool
from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import graph_capture
from vllm.logger import init_logger
from vllm.utils.gc_utils import freeze_gc_for_cudagraph_capture
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.decoding.defaults import decoding_defaults
from vllm_dllm.model_executor.adapter_notes import AdapterNotes
from vllm_dllm.model_executor.adapters import load_adapters
from vllm_dllm.model_executor.backbone import Backbone
from vllm_dllm.model_executor.costs import measure_costs
from vllm_dllm.model_executor.reporting.logprobs import LogprobKeeper
from vllm_dllm.model_executor.reporting.output import StepInFlight
from vllm_dllm.model_executor.reporting.reports import Reporter
from vllm_dllm.model_executor.scorer import Scored, Scorer
from vllm_dllm.model_executor.shift_check import check_shift
from vllm_dllm.model_executor.startup import StepBuilder
from vllm_dllm.model_executor.step.conditioning import Conditioner
from vllm_dllm.model_executor.step.launcher import GraphLauncher, Replay
from vllm_dllm.model_executor.step.policy_programs import Embeddings
from vllm_dllm.model_executor.step.step import Step
from vllm_dllm.model_executor.step.warm_up import warm_up
from vllm_dllm.scheduler.messages import DenoisedOutput, GrammarOrders
from vllm_dllm.scheduler.params import DecodingParams

logger = init_logger("vllm.dllm")


class DiffusionModelRunner(GPUModelRunner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._warming_up = False
        self._grants: dict[str, int] = {}
        self._in_flight: StepInFlight | None = None
        self.adapters = AdapterNotes(self.model_config.diffusion_identity.family.drafting_adapter)
        self._lock = threading.RLock()
        # Every tensor-parallel rank must give an unseeded request the same seed.
        replica = self.parallel_config.data_parallel_index
        self._seeds = np.random.default_rng([(self.model_config.seed or 0) % 2**32, replica])

    @property
    def uses_graphs(self) -> bool:
        mode = self.compilation_config.cudagraph_mode
        return self.device.type == "cuda" and mode != CUDAGraphMode.NONE

    @torch.inference_mode()
    def build_denoiser(self) -> None:
        defaults = decoding_defaults(self.vllm_config)
        assert defaults is not None
        config, model, conditioner = self.vllm_config, self.model, None
        if defaults.model.pattern.self_conditions:
            conditioner = Conditioner(model.soft_embeddings, model.self_conditioning)
        embeddings = Embeddings(model.embed_input_ids, self.model_state.inputs_embeds, conditioner)
        self.builder = StepBuilder(config, defaults, model, embeddings, self.uses_graphs)
        self.denoiser = self.builder.denoiser
        self._reporter, self._logprobs = Reporter(self.denoiser), LogprobKeeper(self.denoiser)
        self.scorer = Scorer(self.denoiser.head)
        logger.info("Preparing the step. At the very first start, this compiles for half a minute.")
        warm_up(self.denoiser)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        self.backbone = Backbone(self)

    @torch.inference_mode()
    def profile_run(self, *args: Any, **kwargs: Any) -> None:
        super().profile_run(*args, **kwargs)
        if self.device.type != "cpu":  # a CPU's cache has a fixed size
            self.builder.profile()

    @torch.inference_mode()
    def capture_model(self, *, profile_only: bool = False) -> int:
        """Returns the bytes taken. vLLM calls it once to measure that, and again to keep."""
        taken = super().capture_model(profile_only=profile_only)
        launcher, manager = self.denoiser.launcher, self.cudagraph_manager
        if not (self.uses_graphs and manager.needs_capture()):
            return taken
        assert isinstance(launcher, GraphLauncher)
        sizes = sorted(self.compilation_config.prefill_cudagraph_capture_token_sizes, reverse=True)
        inputs = [self.backbone.idle_inputs(rows) for rows in sizes if rows <= self.max_num_tokens]
        free = torch.accelerator.get_memory_info()[0]
        with freeze_gc_for_cudagraph_capture(), graph_capture(self.device, manager.capture_stream):
            self.builder.capture(inputs, self._record)
        torch.accelerator.empty_cache()
        taken += max(0, free - torch.accelerator.get_memory_info()[0])
        if profile_only:
            launcher.graphs.clear()
        return taken

    @torch.inference_mode()
    def try_the_model(self) -> None:
        """Its first real passes, so that a model which cannot run fails at start-up."""
        check_shift(self.vllm_config, self.denoiser, self.backbone)
        costs = measure_costs(self.denoiser, self.backbone, self.builder.settings)
        self.denoiser.lookahead.quotas.costs = costs

    def _record(self, program: Callable[[], None]) -> Replay:
        manager, graph = self.cudagraph_manager, torch.cuda.CUDAGraph()
        with (
            capture_pool(manager.pool, self.vllm_config) as pool,
            torch.cuda.graph(graph, pool, stream=manager.capture_stream),
        ):
            program()
        return graph.replay

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Run vLLM's own step meanwhile, since its warm-up requests have no decoding params."""
        self._warming_up = True
        try:
            yield
        finally:
            self._warming_up = False

    @torch.inference_mode()
    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        """Only adds and removes requests and pages, so it seldom waits for the device.
        `sample_tokens` launches the pass."""
        if self._warming_up or kwargs.get("dummy_run"):
            return super().execute_model(scheduler_output, *args, **kwargs)
        finished, preempted = scheduler_output.finished_req_ids, scheduler_output.preempted_req_ids
        leaving = finished.union(preempted or ())
        if self._in_flight and not leaving.isdisjoint(self._in_flight.req_ids):
            self._in_flight.settle()
        with self._lock:
            for req_id in sorted(leaving):
                self.denoiser.remove(req_id, preempted=req_id not in finished)
                self.lora_state.remove_request(req_id)
                if req_id in finished:
                    self.scorer.jobs.pop(req_id, None)
            for request in scheduler_output.scheduled_new_reqs:
                self._admit(request)
        cached = scheduler_output.scheduled_cached_reqs
        for req_id, pages in zip(cached.req_ids, cached.new_block_ids, strict=True):
            if pages is not None:
                self.backbone.add_pages(self.denoiser.slots.of[req_id], pages[0])
        self._grants = scheduler_output.num_scheduled_tokens
        return None if self._grants else DenoisedOutput([])

    def _admit(self, request: NewRequestData) -> None:
        params, kept = request.sampling_params, request.num_computed_tokens
        decoding = DecodingParams.of(params)
        req_id, tokens, scoring = request.req_id, request.prefill_token_ids, decoding.scoring
        if scoring and not scoring.generates:
            slot, resumes = self.denoiser.slots.take(req_id)
        else:
            seed = int(self._seeds.integers(2**63))
            if params.temperature == 0 and self.denoiser.model.pattern.noisy_blocks:
                seed = 0  # or its noise would make a greedy answer differ each time
            sampling = Sampling.from_params(params, fallback_seed=seed)
            slot, resumes = self.denoiser.add(req_id, decoding, sampling, tokens, kept)
        if scoring and (not resumes or req_id in self.scorer.jobs):
            self.scorer.add(req_id, slot, scoring, tokens, kept, params.prompt_logprobs)
        self.backbone.admit(slot, request.block_ids[0], kept)
        self.lora_state.add_request(req_id, slot, request.lora_request)
        if not resumes:
            self._reporter.add(slot, decoding)
            self._logprobs.add(slot, params.num_logprobs, params.logprob_token_ids)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: GrammarOrders | None) -> Any:
        if self._warming_up:
            # Our "logits" here are hidden states, which the warm-up's grammar mask would not fit.
            return super().sample_tokens(None)
        failed = load_adapters(self, self._grants) if self.lora_config else {}
        if failed:
            self._grants = {key: rows for key, rows in self._grants.items() if key not in failed}
        generating, scoring = self.scorer.split(self._grants)
        # Sorted by size, since a CPU's attention batches adjacent equal windows with no copy.
        denoiser, req_ids = self.denoiser, sorted(generating, key=generating.__getitem__)
        granted = np.array([denoiser.slots.of[req_id] for req_id in req_ids], np.int64)
        grants = np.array([generating[req_id] for req_id in req_ids], np.int64)
        capacities = self.backbone.capacities(granted)
        if self._in_flight:
            self._in_flight.settle()

        # The device is idle from here to the launch, so do as little as possible.
        bitmasks = self._apply_orders(grammar_output) if grammar_output else {}
        step = denoiser.plan(granted, grants, capacities, bitmasks, sum(scoring.values()))
        scored = []
        if scoring:
            scored = self._launch_with_scoring(step, req_ids, scoring)
        elif step is not None:
            denoiser.launch(step, *self.backbone.plan(step.pass_rows, req_ids, step))
            self.eplb.step(is_dummy=False, is_profile=False)
        elif self.dp_size > 1:  # the other replicas' experts wait for this one
            self._dummy_run(1, num_active_loras=0)

        keepers = denoiser, self._reporter, self._logprobs
        self._in_flight = StepInFlight(req_ids, granted, step, *keepers, self._lock, scored)
        self._in_flight.failed = failed
        if step and self.parallel_config.world_size > 1 and self._logprobs.wanted(step).any():
            # Logprobs run the sharded head, so every rank must settle. vLLM asks only one.
            self._in_flight.settle()
        return self._in_flight

    def _launch_with_scoring(
        self, step: Step | None, req_ids: list[str], grants: dict[str, int]
    ) -> list[Scored]:
        """The rows that score follow those of the step, in the same pass."""
        laid_out, req_ids = self.scorer.plan(grants, len(req_ids)), [*req_ids, *grants]
        if step is None:
            inputs, backbone = self.backbone.plan(laid_out, req_ids)
            self.denoiser.run([inputs], backbone)
        else:
            joined = step.pass_rows.then(laid_out)
            self.denoiser.launch(step, *self.backbone.plan(joined, req_ids, step))
        self.eplb.step(is_dummy=False, is_profile=False)
        return self.scorer.read(first_row=len(step.input_ids) if step else 0)

    def _apply_orders(self, orders: GrammarOrders) -> dict[int, np.ndarray]:
        """Returns the bitmasks by slot."""
        slot_of, tables = self.denoiser.slots.of, self.denoiser.tables
        for req_id, (valid_end, forced) in orders.repairs.items():
            tables.repair(slot_of[req_id], valid_end, forced)
        for req_id, end in orders.approved.items():
            tables.progress[slot_of[req_id]].approved_end = end
        for req_id in orders.ended:
            tables.progress[slot_of[req_id]].ended = True
        return {slot_of[req_id]: bitmask for req_id, bitmask in orders.bitmasks.items()}

    def before_new_weights(self) -> None:
        """Finish the pass in flight, and have requests drop their drafts. Logprobs and drafts are
        kept as hidden states, which only the old head can read."""
        if self._in_flight:
            self._in_flight.settle()
        self.denoiser.weights_version += 1

    def shutdown(self) -> None:
        for name in ("builder", "denoiser", "backbone", "scorer", "_reporter", "_logprobs"):
            self.__dict__.pop(name, None)
        self._in_flight = None
        super().shutdown()
