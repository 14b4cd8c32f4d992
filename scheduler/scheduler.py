"""vLLM's scheduler, handing out whole windows where it would hand out tokens."""

from typing import Any

from vllm.v1.core.sched.request_queue import RequestQueue, SchedulingPolicy
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.request import Request, RequestStatus

from vllm_dllm.scheduler.fairness import FairShare
from vllm_dllm.scheduler.messages import DenoisedOutput, WindowedOutput, extend
from vllm_dllm.scheduler.params import DecodingParams
from vllm_dllm.scheduler.stats import DecodingStats
from vllm_dllm.scheduler.windows import Cursor, Kind, Progress, Window


class WindowScheduler(Scheduler):
    """`num_computed_tokens` is the kept position. Pages, queues and preemption are vLLM's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._cursors: dict[str, Cursor] = {}
        self._last_turn: dict[str, int] = {}
        self._granted: dict[str, Window[int]] = {}
        self._budget = 0
        self._share = FairShare()
        self.decoding_stats = DecodingStats()
        # The request that the budget kept at the head of the queue, and its hit in the cache.
        self._blocked: tuple[Request, int] | None = None

    def add_request(self, request: Request) -> None:
        decoding = DecodingParams.of(request.sampling_params)
        self._cursors[request.request_id] = Cursor(decoding.layout)
        super().add_request(request)
        self._last_turn[request.request_id] = self.current_step
        self.decoding_stats.open(request.request_id, decoding.stats_key, decoding.values["report"])

    def _enqueue_waiting_request(self, request: Request) -> None:
        """Park the answers with which one request would take every seat or every page."""
        decoding = DecodingParams.of(request.sampling_params)
        pages = -(-decoding.layout.positions // self.block_size)
        room = min(self.max_num_active_reqs, (self.kv_cache_config.num_blocks - 1) // pages)
        priority = request.priority if self.policy == SchedulingPolicy.PRIORITY else 0
        customer, widest = decoding.customer or request.request_id, decoding.layout.widest_window
        if self._share.add(request.request_id, customer, priority, widest, room):
            super()._enqueue_waiting_request(request)

    def get_request_counts(self) -> tuple[int, int]:
        running, waiting = super().get_request_counts()
        return running, waiting + self._share.num_parked

    def schedule(self, throttle_prefills: bool = False) -> WindowedOutput:
        for req_id in self._share.unpark():
            super()._enqueue_waiting_request(self.requests[req_id])
        self._share_budget()
        output = super().schedule(throttle_prefills)
        self._share.charge(output.num_scheduled_tokens)
        windows = {req_id: self._granted[req_id] for req_id in output.num_scheduled_tokens}
        self._last_turn.update(dict.fromkeys(windows, self.current_step))
        return extend(output, WindowedOutput, windows=windows)

    def _share_budget(self) -> None:
        """Serve whoever has waited longest, so that wide and narrow windows take turns."""
        self._granted, self._budget = {}, self.max_num_scheduled_tokens
        self._share.start_pass(request.request_id for request in self.running)
        claims = [(request, request.num_computed_tokens) for request in self.running]
        blocked, self._blocked = self._blocked, None
        if blocked and not blocked[0].is_finished():
            claims.append(blocked)
        ranked = self.policy == SchedulingPolicy.PRIORITY
        claims.sort(key=lambda c: (ranked * c[0].priority, self._last_turn[c[0].request_id]))
        for request, kept in claims:
            self._grant(request, kept)

    def _grant(self, request: Request, kept: int) -> int | None:
        """The rows granted: 0 if the budget is short, and None if it is not this one's turn."""
        self._revoke(request)
        cursor = self._cursors[request.request_id]
        whole = cursor.window(kept, request.num_tokens)
        if not self._share.allows(request.request_id, whole.rows):
            return None
        window: Window[int] | None = whole if whole.rows <= self._budget else None
        if self.scheduler_config.enable_chunked_prefill:
            cap = self.scheduler_config.long_prefill_token_threshold or self._budget
            if whole.rows > (limit := min(self._budget, max(cap, cursor.layout.block))):
                window = cursor.chunk(whole, limit) or window
        if window is None:
            return 0
        self._granted[request.request_id] = window
        self._budget -= window.rows
        self._share.take(request.request_id, window.rows)
        return window.rows

    def _revoke(self, request: Request) -> Window[int] | None:
        if window := self._granted.pop(request.request_id, None):
            self._budget += window.rows
            self._share.give_back(request.request_id, window.rows)
        return window

    def _reserve_prefill_lookahead(
        self, request: Request, num_computed_tokens: int, num_new_tokens: int
    ) -> int:
        """vLLM's last word on a request's rows, asked of running and waiting ones alike."""
        if request.status == RequestStatus.RUNNING:
            window = self._granted.get(request.request_id)
            return window.rows if window else 0
        rows = self._grant(request, num_computed_tokens)
        if rows == 0:
            self._blocked = request, num_computed_tokens
        return rows or 0

    def _next_waiting_queue(self, take_async_kv: bool) -> RequestQueue | None:
        # Narrow windows must not overtake a wide one for ever.
        return None if self._blocked else super()._next_waiting_queue(take_async_kv)

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        # vLLM hashes a page when it schedules the write. This write will never happen.
        if window := self._revoke(request):
            (pages,) = self.kv_cache_manager.get_block_ids(request.request_id)
            self.kv_cache_manager.evict_blocks(set(pages[window.start // self.block_size :]))
        self._cursors[request.request_id].drop_cache()
        super()._preempt_request(request, *args, **kwargs)

    def update_from_output(
        self, scheduler_output: WindowedOutput, model_runner_output: DenoisedOutput
    ) -> dict[int, EngineCoreOutputs]:
        output = model_runner_output
        if not scheduler_output.windows:  # a step that only tells the worker who has left
            return super().update_from_output(scheduler_output, output)
        for index, req_id in enumerate(output.req_ids):
            request = self.requests.get(req_id)
            if request is None or request.is_finished():
                continue
            window, emitted = scheduler_output.windows[req_id], len(output.sampled_token_ids[index])
            request.num_computed_tokens = self._cursors[req_id].advance(
                window, request.num_tokens + emitted, Progress(*output.progress[index])
            )
            request.is_prefill_chunk = window.kind == Kind.WRITE
            self.decoding_stats.count_pass(req_id, window.rows, output.notes.get(req_id))
        self._granted = {}
        outputs = super().update_from_output(scheduler_output, output)
        self._send_frames(output, outputs)
        self.decoding_stats.settle(output.counts, outputs.values())
        return outputs

    def _send_frames(self, step: DenoisedOutput, outputs: dict[int, EngineCoreOutputs]) -> None:
        """A trace must not wait for the next final token, so it gets an output of no tokens."""
        for req_id, notes in step.notes.items():
            request = self.requests.get(req_id)
            if request and "frames" in notes and not notes["fixed_at"] and not self.collect_stats:
                batch = outputs.setdefault(request.client_index, EngineCoreOutputs(outputs=[]))
                # The front end looks for these in a request's first output.
                if prefill := request.take_prefill_stats():
                    prefill.finalize(self.kv_cache_manager.estimate_cached_tokens(request))
                batch.outputs.append(EngineCoreOutput(req_id, [], prefill_stats=prefill))

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self.decoding_stats.close(request.request_id)
        self._share.remove(request.request_id)
        del self._cursors[request.request_id], self._last_turn[request.request_id]
        return super()._free_request(request, *args, **kwargs)
