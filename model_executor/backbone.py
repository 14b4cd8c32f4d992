"""The backbone's part of a step: its inputs, its pages, and vLLM's graph or model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import BatchDescriptor, set_forward_context
from vllm.v1.worker.gpu.dp_utils import dispatch_cg_and_sync_dp
from vllm.v1.worker.gpu.lora_utils import get_num_active_loras_for_dispatch

from vllm_dllm.kernels.attention import Batch, Radius
from vllm_dllm.model_executor.attention.backend import SlidingAttentionBackend
from vllm_dllm.model_executor.attention.interface import (
    WindowAttentionBuilder,
    WindowAttentionMetadata,
)
from vllm_dllm.model_executor.step.launcher import Launch
from vllm_dllm.model_executor.step.rows import PassRows
from vllm_dllm.model_executor.step.step import Step

_ROW_FIELDS = 3  # token ids, positions, and whether the row is padding


class LayerKind(NamedTuple):
    """Layers that share a plan for their attention. All kinds share a request's pages."""

    names: list[str]
    attention: WindowAttentionBuilder
    radius: Radius | None


class Backbone:
    """`runner` is vLLM's model runner, which builds a new `Backbone` with each KV cache."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        (groups,), self.config = runner.attn_groups, runner.vllm_config
        self.kinds = [
            LayerKind(
                group.layer_names,
                group.get_metadata_builder(0),
                runner.model.radius if group.backend is SlidingAttentionBackend else None,
            )
            for group in groups
        ]
        self.page_size = groups[0].kv_cache_spec.block_size
        most = -(-runner.max_model_len // self.page_size)
        self._pages = np.zeros((runner.max_num_reqs, most), np.int32)
        self._page_counts = np.zeros(runner.max_num_reqs, np.int64)

    def admit(self, slot: int, pages: Sequence[int], kept: int) -> None:
        self._page_counts[slot] = 0
        self.add_pages(slot, pages)
        for kind in self.kinds if kept else ():
            kind.attention.admit(slot, self._pages[slot, : -(-kept // self.page_size)].copy())

    def add_pages(self, slot: int, pages: Sequence[int]) -> None:
        count = self._page_counts[slot]
        self._pages[slot, count : count + len(pages)] = pages
        self._page_counts[slot] += len(pages)

    def capacities(self, slots: np.ndarray) -> np.ndarray:
        """The positions of KV cache that each slot's pages hold."""
        return self._page_counts[slots] * self.page_size

    def plan(
        self, laid_out: PassRows, req_ids: list[str], step: Step | None = None
    ) -> tuple[Launch, Callable[[], Tensor]]:
        """The launch that fills the backbone's inputs, and the call that runs it. The rows start
        with those of `step`, if the pass has one."""
        runner, slots, used = self._runner, laid_out.slots, len(laid_out.input_ids)
        loras = self._activate_loras(laid_out, req_ids, step) if runner.lora_config else 0
        shape, sync = dispatch_cg_and_sync_dp(
            runner.cudagraph_manager,
            num_reqs=len(slots),
            num_tokens=used,
            uniform_token_count=None,
            dp_size=runner.dp_size,
            dp_rank=runner.dp_rank,
            num_active_loras=loras,
            parallel_config=runner.parallel_config,
        )
        runner.eplb.prepare_forward(runner.model_config, used, None)
        inputs = self._inputs(shape.num_tokens, laid_out)
        return inputs, partial(self.run, shape, sync and sync.num_tokens_across_dp)

    def _activate_loras(self, laid_out: PassRows, req_ids: list[str], step: Step | None) -> int:
        runner, ran = self._runner, [req_ids[index] for index in laid_out.requests.tolist()]
        state, one_each = runner.lora_state, np.ones_like(laid_out.slots)
        by_request, by_row, loras = state.make_lora_inputs(
            ran, laid_out.slots, laid_out.counts, one_each
        )
        if only_drafting := runner.adapters.only_drafting:
            ids = np.array(by_row)
            left_out = np.isin(ids, list(only_drafting))
            if step:
                left_out[step.drafting_rows.nonzero()] = False
            by_row = tuple(np.where(left_out, 0, ids))
        runner._set_active_loras(by_request, by_row, loras)
        return get_num_active_loras_for_dispatch(runner.lora_config, state, ran, False)

    def idle_inputs(self, rows: int) -> Launch:
        none = np.zeros(0, np.int64)
        return self._inputs(rows, PassRows(none, none, none, none, none, none, Batch.empty().sight))

    def _inputs(self, rows: int, laid_out: PassRows) -> Launch:
        ids, positions = laid_out.input_ids, laid_out.positions
        by_row, plans = np.zeros((_ROW_FIELDS, rows), np.int64), []
        by_row[0, : len(ids)], by_row[1, : len(ids)], by_row[2, len(ids) :] = ids, positions, 1
        for _, attention, radius in self.kinds:
            batch = Batch(laid_out.counts, laid_out.sight)
            if radius:
                start = (laid_out.anchors if radius.from_canvas else positions) - radius.before
                batch = batch.within(start, positions + radius.after + 1, positions)
            plans.append(attention.plan(batch, laid_out.slots, self._pages, rows))
        load = partial(self._load, rows, [by_row.size, *map(len, plans)])
        return Launch(("inputs", rows), load, np.concatenate([by_row.ravel(), *plans]))

    def _load(self, rows: int, sizes: list[int], plan: Tensor) -> None:
        runner, (by_row, *plans) = self._runner, plan.split(sizes)
        ids, positions, is_padding = by_row.view(_ROW_FIELDS, rows)
        runner.model_state.inputs_embeds[:rows] = runner.model.embed_input_ids(ids)
        runner.input_buffers.positions[:rows] = positions
        runner.input_buffers.is_padding[:rows] = is_padding
        for kind, own in zip(self.kinds, plans, strict=True):
            kind.attention.load(own, rows)

    def run(self, shape: Any, rows_across_dp: Tensor | None) -> Tensor:
        """`shape` is one of vLLM's BatchExecutionDescriptors."""
        runner, graphs = self._runner, self._runner.cudagraph_manager
        if shape.cg_mode == CUDAGraphMode.FULL:
            return graphs.run_fullgraph(shape)
        with self.forward_context(shape, rows_across_dp):
            inputs = self.model_inputs(shape.num_tokens)
            if shape.cg_mode == CUDAGraphMode.PIECEWISE:
                return graphs.run_pw_graph(runner.model, inputs)
            return runner.model(**inputs)

    def forward_context(self, shape: Any, rows_across_dp: Tensor | None = None) -> Any:
        runner, rows = self._runner, shape.num_tokens
        metadata: dict[str, WindowAttentionMetadata] = {}
        for kind in self.kinds:
            metadata |= dict.fromkeys(kind.names, kind.attention.metadata(rows))
        return set_forward_context(
            metadata,
            runner.vllm_config,
            num_tokens=rows,
            cudagraph_runtime_mode=shape.cg_mode,
            num_tokens_across_dp=rows_across_dp,
            batch_descriptor=BatchDescriptor(rows, num_active_loras=shape.num_active_loras),
            slot_mapping={name: own.slot_mapping for name, own in metadata.items()},
            is_padding=runner.input_buffers.is_padding[:rows],
        )

    def model_inputs(self, rows: int) -> dict[str, Tensor | None]:
        runner = self._runner
        positions = runner.input_buffers.positions[:rows]
        embeds = runner.model_state.prepare_dummy_inputs(0, rows)
        return {"positions": positions, "intermediate_tensors": None, **embeds}
