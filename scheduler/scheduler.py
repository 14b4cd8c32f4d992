"""vLLM's scheduler, granting rows for whole windows where it would hand out tokens."""

from typing import Any

from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import RequestQueue, SchedulingPolicy
from vllm.v1.core.sched.scheduler import RequestError, Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.request import Request, RequestStatus

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.scheduler.bounds import Bounds
from vllm_dllm.scheduler.constraints import Constraint, DeadEnd, Grammars
from vllm_dllm.scheduler.fairness import CPU_SIZES, GPU_SIZES, FairShare
from vllm_dllm.scheduler.grants import Demand
from vllm_dllm.scheduler.limits import MOST_ADJUSTED
from vllm_dllm.scheduler.messages import DenoisedOutput, GrammarOrders
from vllm_dllm.scheduler.params import DecodingParams
from vllm_dllm.scheduler.scoring import Scores, ScoringDemand
from vllm_dllm.scheduler.stats import DecodingStats

_DEAD_END = (
    "No token of this model's vocabulary can continue the answer under its structured output, "
    "bad_words and allowed_token_ids."
)


class WindowScheduler(Scheduler):
    """Pages, queues and preemption are vLLM's. A request's `num_computed_tokens` is the position
    before which its keys stay in the cache, and its next window starts there.

    A *window* is the rows that a request runs in one pass, and a *grant* is how many it may run. A
    client's request with `n` answers is `n` requests here, which `FairShare` treats as one
    customer. docs/porting.md says what each override of a private method relies on.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        defaults = self.vllm_config.model_config.decoding_defaults
        assert defaults is not None
        self._model = defaults.model
        self._demands: dict[str, Demand] = {}
        self._constraints: dict[str, Constraint] = {}
        self._scores = Scores(self._demands)
        self._granted: dict[str, int] = {}  # rows by request, in the pass being scheduled
        self._rows_left = 0  # of that pass's token budget
        self._fair_share = FairShare(CPU_SIZES if current_platform.is_cpu() else GPU_SIZES)
        self.decoding_stats = DecodingStats()
        # The first waiting request, if the last pass had too few rows left for its window.
        self._blocked: Request | None = None
        self._draining: set[str] = set()  # the requests that a pause waits for
        self._vllm_allocate_slots = self.kv_cache_manager.allocate_slots
        self.kv_cache_manager.allocate_slots = self._allocate_pages
        self.structured_output_manager: Grammars = Grammars(kwargs["structured_output_manager"])
        self._model.give_an_end(self.structured_output_manager.tokenizer)

    def add_request(self, request: Request) -> None:
        req_id, decoding = request.request_id, DecodingParams.of(request.sampling_params)
        self._demands[req_id] = Demand(
            Bounds(decoding.layout), self.current_step, decoding.looks_ahead
        )
        _stop_at_the_models_ends(request.sampling_params)
        if decoding.scoring:
            self._scores.add(req_id, decoding.scoring, self.max_num_scheduled_tokens)
        if decoding.constrained:
            manager = self.structured_output_manager.manager
            self._constraints[req_id] = Constraint(request, decoding.layout, self._model, manager)
        if decoding.layout.is_off_grid and request.prefix_cache_hit_limit is None:
            # After preemption, only the prompt may come from the prefix cache.
            request.prefix_cache_hit_limit = decoding.layout.prompt_length
        super().add_request(request)
        self.decoding_stats.open(req_id, decoding)

    def _enqueue_waiting_request(self, request: Request) -> None:
        """A customer with many answers must not fill the batch or the cache. Its surplus requests
        are parked outside vLLM's queue until others of its own have ended."""
        decoding = DecodingParams.of(request.sampling_params)
        bounds = self._demands[request.request_id].bounds
        pages = -(-bounds.positions // self.block_size)
        room = min(self.max_num_active_reqs, (self.kv_cache_config.num_blocks - 1) // pages)
        priority = request.priority if self.policy == SchedulingPolicy.PRIORITY else 0
        customer, widest = decoding.customer or request.request_id, bounds.widest_window
        scores = decoding.scoring is not None
        if self._fair_share.add(request.request_id, customer, priority, widest, room, scores):
            super()._enqueue_waiting_request(request)

    def get_request_counts(self) -> tuple[int, int]:
        running, waiting = super().get_request_counts()
        return running, waiting + self._fair_share.num_parked

    def set_pause_state(self, pause_state: PauseState) -> None:
        """PAUSED_NEW lets the running requests finish. Ours also waits for the preempted ones, and
        for every other answer of a customer that has begun."""
        if pause_state != PauseState.PAUSED_NEW:
            self._draining = set()
        elif self.pause_state == PauseState.UNPAUSED:
            begun = RequestStatus.RUNNING, RequestStatus.PREEMPTED
            started = [req_id for req_id, each in self.requests.items() if each.status in begun]
            self._draining = self._fair_share.begun(started)
        super().set_pause_state(pause_state)

    def get_num_unfinished_requests(self) -> int:
        return len(self._draining) or super().get_num_unfinished_requests()

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        for req_id in self._fair_share.unpark():
            super()._enqueue_waiting_request(self.requests[req_id])
        if self._draining:  # during a pause, vLLM admits requests only from `kv_holding_waiting`
            draining = [each for each in self.waiting if each.request_id in self._draining]
            self.waiting.remove_requests(draining)
            for request in draining:
                self.kv_holding_waiting.add_request(request)
        self._share_budget()
        return super().schedule(throttle_prefills)

    def _share_budget(self) -> None:
        """Grant rows to the running requests and the blocked one, before vLLM's loop asks. Whoever
        has waited longest goes first, so that wide and narrow windows take turns."""
        self._granted, self._rows_left = {}, self.max_num_scheduled_tokens
        self._fair_share.start_pass(request.request_id for request in self.running)
        claims = list(self.running)
        blocked, self._blocked = self._blocked, None
        is_paused = self.pause_state != PauseState.UNPAUSED
        if blocked and not blocked.is_finished() and not is_paused:
            claims.append(blocked)
        by_priority, demands = self.policy == SchedulingPolicy.PRIORITY, self._demands
        claims.sort(key=lambda r: (by_priority * r.priority, demands[r.request_id].last_turn))
        for request in claims:
            self._grant(request)

    def _grant(self, request: Request) -> int | None:
        """Returns the rows granted: 0 if too few are left, and None if fair sharing makes the
        request sit this pass out."""
        req_id, in_flight = request.request_id, request.num_in_flight_tokens
        demand = self._demands[req_id]
        rows = demand.rows(in_flight)
        # With a pass in flight, `rows` is an estimate and the worker may run a wider window.
        # So fairness is asked about the widest.
        if not self._fair_share.allows(req_id, demand.bounds.widest_window if in_flight else rows):
            return None
        cap = self.scheduler_config.long_prefill_token_threshold or self._rows_left
        cap = self._fair_share.longest_chunk(req_id, cap)
        if (rows > self._rows_left or rows > cap) and self.scheduler_config.enable_chunked_prefill:
            limit = min(self._rows_left, max(cap, demand.layout.block))
            rows = demand.chunk(request.num_tokens, in_flight, limit) or rows
        if rows > self._rows_left:
            return 0
        self._granted[req_id] = rows
        self._rows_left -= rows
        self._fair_share.take(req_id, rows)
        return rows

    def _revoke(self, request: Request) -> None:
        if rows := self._granted.pop(request.request_id, 0):
            self._rows_left += rows
            self._fair_share.give_back(request.request_id, rows)

    def _clip_prefill_chunk_end(
        self, request: Request, num_computed_tokens: int, num_new_tokens: int
    ) -> int:
        """Returns the request's grant. We borrow this method because it is the last in which vLLM's
        loop lets a request's count of tokens change, whether it is running or waiting."""
        if request.status == RequestStatus.RUNNING:
            return self._granted.get(request.request_id, 0)
        self._revoke(request)  # `_share_budget` may have set rows aside for it
        demand, is_new = self._demands[request.request_id], not request.num_preemptions
        demand.start_from(num_computed_tokens, request.num_tokens, is_new)
        rows = self._grant(request)
        if rows == 0:
            self._blocked = request
        return rows or 0

    def _next_waiting_queue(self, take_async_kv: bool) -> RequestQueue | None:
        # Admit nobody past a blocked request, or narrow windows could keep it out for ever.
        return None if self._blocked else super()._next_waiting_queue(take_async_kv)

    def _allocate_pages(self, request: Request, rows: int, **kwargs: Any) -> KVCacheBlocks | None:
        """Stands in for `allocate_slots`. It takes pages for any window that the worker may pick,
        and in most steps the request has them already."""
        demand = self._demands[request.request_id]
        needed = demand.positions_needed(request.num_tokens, request.num_in_flight_tokens)
        wanted = demand.positions_wanted(request.num_tokens, request.num_in_flight_tokens)
        if wanted and self._can_spare(wanted - demand.positions):
            needed = max(needed, wanted)
        if needed <= demand.positions:
            return self.kv_cache_manager.empty_kv_cache_blocks
        if request.status == RequestStatus.RUNNING:
            # The worker may run other rows than were granted. So the pages are offered to the
            # prefix cache only in `_record_progress`, once it is known which keys are final.
            kwargs["delay_cache_blocks"] = True
            rows = needed - request.num_computed_tokens
        else:
            if isinstance(demand, ScoringDemand):
                shared = demand.shared_rows(rows)
                # vLLM offers all `rows` to the prefix cache, so the masks count as lookahead.
                kwargs["delay_cache_blocks"] = not shared
                rows = shared or 1
            elif demand.layout.is_off_grid and request.num_output_tokens:
                kwargs["delay_cache_blocks"] = True
            if self._may_sit_out(request):
                kwargs["delay_cache_blocks"] = True
            kwargs["num_lookahead_tokens"] = max(0, needed - demand.kept - rows)
        pages = self._vllm_allocate_slots(request, rows, **kwargs)
        if pages is not None:
            demand.positions = -(-needed // self.block_size) * self.block_size
        return pages

    def _may_sit_out(self, request: Request) -> bool:
        """Whether a new request may have to wait for its turn, with its first pages unwritten."""
        is_crowded = len(self.running) >= MOST_ADJUSTED
        return is_crowded and Sampling.from_params(request.sampling_params).adjusts_logits

    def _can_spare(self, positions: int) -> bool:
        """Guesses get pages early only while half the pool stays free for real windows."""
        pool = self.kv_cache_manager.block_pool
        return pool.get_num_free_blocks() - positions / self.block_size > pool.num_gpu_blocks / 2

    def _update_after_schedule(self, output: SchedulerOutput) -> None:
        """vLLM has counted the granted rows as computed. Undo that, since most will run again."""
        super()._update_after_schedule(output)
        for req_id, rows in output.num_scheduled_tokens.items():
            request, demand = self.requests[req_id], self._demands[req_id]
            request.num_computed_tokens, demand.last_turn = demand.kept, self.current_step
            if req_id in self._constraints and request.num_in_flight_tokens > rows:
                # An earlier pass is in flight. vLLM must hold this one back until the constraint
                # has checked that pass's tokens.
                output.pending_structured_output_tokens = True

    def _preempt_request(self, request: Request, timestamp: float, **_: Any) -> None:
        """Ignores `drop_stale_output`. The worker has moved past the tokens of a pass in flight,
        and will not send them again."""
        self._revoke(request)
        super()._preempt_request(request, timestamp)

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> GrammarOrders | None:
        if not (self._constraints or scheduler_output.pending_structured_output_tokens):
            return None
        orders = GrammarOrders()
        for req_id in scheduler_output.num_scheduled_tokens:
            if req_id not in self.requests:
                orders.ended.append(req_id)
            elif constraint := self._constraints.get(req_id):
                if constraint.repair:
                    orders.repairs[req_id], constraint.repair = constraint.repair, None
                orders.approved[req_id] = constraint.approved_end
                if constraint.bitmask is not None:
                    orders.bitmasks[req_id] = constraint.bitmask
        return orders

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: DenoisedOutput
    ) -> dict[int, EngineCoreOutputs]:
        output, used = model_runner_output, {}
        reports = zip(output.req_ids, *output.progress, strict=True)
        for index, (req_id, rows, step, kept, next_rows) in enumerate(reports):
            if (request := self.requests.get(req_id)) is None:
                continue
            if request.status == RequestStatus.RUNNING:
                self._record_progress(request, kept, next_rows, sat_out=not rows)
            if rows:
                used[req_id] = rows
                if req_id in self._constraints:
                    self._apply_constraint(req_id, output, index, step)
                self.decoding_stats.count_pass(req_id, rows, output.notes.get(req_id))
        self._fair_share.charge(used)
        if output.scored or self._scores.unsent:
            self._scores.take_in(output)
        self._end_failed_requests(output)
        any_failed = bool(self.grammar_compile_error_reqs)
        outputs = super().update_from_output(scheduler_output, output)
        if any_failed:
            _copy_errors_to_stop_reasons(outputs)
        for req_id, assumed in output.assumed.items():
            if (constraint := self._constraints.get(req_id)) and constraint.bitmask is None:
                constraint.approve(assumed)
        self._send_frames(output, outputs)
        self.decoding_stats.settle(output.counts, outputs.values(), output.missed_graphs)
        return outputs

    def _end_failed_requests(self, output: DenoisedOutput) -> None:
        """End the requests whose adapter the worker could not load."""
        for req_id, reason in output.failed.items():
            output.add_undenoised(req_id, [])
            if (request := self.requests.get(req_id)) is None:
                continue
            # Its pages were offered to the prefix cache and never written. Any other running
            # request with that adapter may have taken them.
            for each in {request, *self.running}:
                if each.lora_request == request.lora_request:
                    (pages,) = self.kv_cache_manager.get_block_ids(each.request_id)
                    self.kv_cache_manager.evict_blocks(set(pages))
                    self._end_with_error(each.request_id, reason)

    def _end_with_error(self, req_id: str, message: str) -> None:
        """vLLM's table of grammar errors is its only way for a scheduler to fail a request with a
        message, so every kind of error goes there."""
        self.grammar_compile_error_reqs[req_id] = RequestError("validation_error", message)

    def _record_progress(self, request: Request, kept: int, next_rows: int, sat_out: bool) -> None:
        """Note where the worker says that the request has got to, and offer its newly final pages
        to the prefix cache."""
        demand = self._demands[request.request_id]
        # After right guesses, `kept` can be past the tokens that vLLM has received and hashed.
        shared = min(kept, request.num_tokens)
        if shared // self.block_size > demand.shared // self.block_size:
            self.kv_cache_manager.cache_blocks(request, shared)
            demand.shared = shared
        demand.kept = request.num_computed_tokens = kept
        demand.next_rows, demand.sat_out = max(1, next_rows), sat_out
        request.is_prefill_chunk = next_rows > demand.bounds.widest_window

    def _apply_constraint(self, req_id: str, output: DenoisedOutput, index: int, step: int) -> None:
        """Cut the request's tokens in `output` to the valid ones, and append the forced ones."""
        if not (tokens := output.sampled_token_ids[index]):
            return
        try:
            valid, forced = self._constraints[req_id].check(tokens)
        except DeadEnd:
            valid = forced = []
            self._end_with_error(req_id, _DEAD_END)
        output.sampled_token_ids[index] = valid + forced
        if notes := output.notes.get(req_id):
            notes["fixed_at"] = notes["fixed_at"][: len(valid)] + [step] * len(forced)

    def _send_frames(self, step: DenoisedOutput, outputs: dict[int, EngineCoreOutputs]) -> None:
        """Send a canvas or a trace's frames in an output of no tokens, if none became final.

        vLLM times that output as a token. So a trace waits while statistics are collected.
        """
        for req_id, notes in step.notes.items():
            request = self.requests.get(req_id)
            is_watched = "canvas" in notes or ("frames" in notes and not self.collect_stats)
            if request and is_watched and not notes["fixed_at"]:
                batch = outputs.setdefault(request.client_index, EngineCoreOutputs(outputs=[]))
                # The front end reads the prefill's statistics only from a request's first output.
                if prefill := request.take_prefill_stats():
                    prefill.finalize(self.kv_cache_manager.estimate_cached_tokens(request))
                batch.outputs.append(EngineCoreOutput(req_id, [], prefill_stats=prefill))
                if packed := batch.packed_logprobs:  # it holds where each output's logprobs start
                    packed.cu_num_generated_tokens.append(len(packed.logprobs))

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self.decoding_stats.close(request.request_id)
        self._fair_share.remove(request.request_id)
        self._draining.discard(request.request_id)
        self._constraints.pop(request.request_id, None)
        self._scores.unsent.pop(request.request_id, None)
        del self._demands[request.request_id]
        return super()._free_request(request, *args, **kwargs)


def _stop_at_the_models_ends(params: Any) -> None:
    """vLLM's check for a stop reads this set. Unlike the list, it does not leave this process."""
    if not params.ignore_eos:
        params._stop_token_ids_set = frozenset(params.all_stop_token_ids)


def _copy_errors_to_stop_reasons(outputs: dict[int, EngineCoreOutputs]) -> None:
    """Offline, vLLM drops an error's message, but keeps the stop reason."""
    for batch in outputs.values():
        for output in batch.outputs:
            if output.error:
                output.stop_reason = output.error.message
