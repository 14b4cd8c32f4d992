"""A policy's two programs for requests that look ahead. Each runs once for each depth.

A *chain* is a request's real window and the windows of its guesses. `check` takes the policy's
true step in one of them, if the step before gave what that window assumed. Afterwards `guess`
takes further steps on copies of the state, going by a *forecast*: the newest prediction that there
is for each position. Its outcomes are the next pass's guesses.
"""

from dataclasses import replace

import torch
from torch import Tensor

from vllm_dllm.model_executor.step import policy_plans
from vllm_dllm.model_executor.step.planes import BLOCK, BLOCK_PLANES, LINK, open_position
from vllm_dllm.model_executor.step.policy_plans import (
    FIRST_FIXED_ENTRY,
    FIRST_TOKEN_ENTRY,
    Header,
    Upcoming,
)
from vllm_dllm.model_executor.step.policy_programs import (
    Plan,
    PolicyPrograms,
    is_unsure,
    put_rows,
)
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.step import CERTAIN, MISSED, UNREAD, UNSURE
from vllm_dllm.policies.base import Block, Prediction
from vllm_dllm.policies.options import Options
from vllm_dllm.scheduler.geometry import NONE

_BEFORE_PLANES = 2  # the numbers that `Lanes.latest` has before a block's planes


class Lanes:
    """What one run of a chain's program leaves for the next, on the device. It lasts for one pass.

    A request has a lane for each depth. What belongs to its whole chain is kept in its first lane.
    """

    def __init__(self, slots: Slots, width: int) -> None:
        def table(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(slots.lanes + 1, *shape, dtype=dtype, device=slots.device)

        # By first lane: whether every step so far gave what the next window assumed.
        self.on_track = table(1, dtype=torch.bool)
        # By first lane: the newest block's index in `Upcoming`, the depth of the last true step,
        # and then that block's planes, interleaved.
        self.latest = table(_BEFORE_PLANES + BLOCK_PLANES * width)
        self.forecasts = table(policy_plans.horizon(width))  # by lane


class ChainPrograms:
    def __init__(self, programs: PolicyPrograms, lanes: Lanes) -> None:
        self._programs, self._lanes, model = programs, lanes, programs.policy.model
        self._opens_blocks, self._mask_id = model.pattern.opens_blocks, model.mask_id
        opened = torch.tensor(open_position(model.mask_id)).view(-1, 1, 1)
        self._open_position = opened.to(programs.slots.device)

    def check(self, plan: Plan) -> Tensor:
        """Returns what `PolicyPrograms.step` does."""
        programs, lanes, header = self._programs, self._lanes, plan.header
        in_block = torch.arange(plan.planes.size(2), device=plan.planes.device) < header.length
        holds = lanes.on_track.index_select(0, header.first_lane[:, 0])
        if programs.alters_embeddings:
            # The window ran on embeddings made from the guess's state. The true state must agree.
            sources = header.slot, header.state_row
            true, assumed = (programs.embedded(plan, row) for row in sources)
            holds &= ((true == assumed).all(2) | ~in_block).all(1, keepdim=True)
        reached = holds | (header.depth == 0)

        block = programs.block(plan.planes, header, header.slot)
        prediction = programs.prediction(plan.plane(LINK.entry))
        unsure = is_unsure(block, prediction, header)
        taken = reached & ~unsure
        target = header.target.where(taken, programs.slots.spare)
        outcome = self._take_step(block, prediction, plan.options, header, target, in_block)
        programs.remember(plan, target == header.slot)
        # The plan ends with the ASSUMED planes.
        as_assumed = (outcome == plan.planes[-BLOCK_PLANES:]).all(0).all(1, keepdim=True)
        lanes.on_track.index_copy_(0, header.target_lane[:, 0], taken & as_assumed)
        # An unsure step is kept too, so that the guesses have a start. The host will drop them.
        first_lanes = header.target_lane.where(reached, programs.slots.spare_lane)
        self._keep(first_lanes, header.upcoming, header.depth, outcome)
        put_rows(lanes.forecasts, header.lane, plan.extra)
        verdict = (unsure * UNSURE).where(reached, MISSED)
        return torch.cat([outcome, programs.remarks(block, prediction, verdict)])

    def guess(self, plan: Plan) -> Tensor:
        """Returns the fields of `Blocks`, and then a plane with the block's start, or NONE if the
        forecast lacked a position that the policy reads."""
        programs, header, (_, count, width) = self._programs, plan.header, plan.planes.shape
        latest = self._lanes.latest[:, : _BEFORE_PLANES + BLOCK_PLANES * width].index_select(
            0, header.first_lane[:, 0]
        )
        upcoming, depth, last = latest.split([1, 1, BLOCK_PLANES * width], dim=1)
        planes = last.view(count, width, BLOCK_PLANES).permute(2, 0, 1)

        # A finished block gives way to the next, whose shape the host has worked out.
        fresh = (planes[BLOCK.masked] + planes[BLOCK.pending]).sum(1, keepdim=True) == 0
        upcoming = upcoming + fresh
        shapes = plan.extra.view(count, -1, policy_plans.UPCOMING_FIELDS)
        own = torch.arange(count, device=planes.device)[:, None]
        shape = Upcoming(*shapes[own, upcoming].unbind(2))
        columns = torch.arange(width, device=planes.device)
        in_block = columns < shape.length
        # Go by the window that ran this same step on a wrong guess, or else by the deepest. It had
        # this step's noise, and nearly its input.
        lane = header.first_lane + (depth + header.depth).minimum(header.last_depth)
        at = (shape.offset + columns).clamp(max=policy_plans.horizon(width) - 1)
        entries = self._lanes.forecasts[lane, at]

        is_fixed, is_token = entries <= FIRST_FIXED_ENTRY, _plane_numbers(planes) == BLOCK.tokens
        is_open = fresh & in_block & (columns >= shape.first_mask) & ~is_fixed
        planes = self._open_position.where(is_open, planes * (~fresh | is_token))
        planes = (FIRST_FIXED_ENTRY - entries).where(fresh & is_fixed & is_token, planes)
        header = replace(header, fresh=fresh, step=header.step + depth, **shape.shape())
        block = programs.block(planes, header, header.state_row)
        # The likeliest outcome of a verification is that every draft passes.
        entries = torch.where(block.span, FIRST_TOKEN_ENTRY - block.tokens, entries)
        wanted = (planes[BLOCK.reads] > 0) & ~is_fixed
        is_blind = (wanted & (entries == UNREAD)).any(1, keepdim=True)

        prediction = self._forecast(entries * wanted, block)
        outcome = self._take_step(block, prediction, plan.options, header, header.target, in_block)
        self._keep(header.target_lane, upcoming, depth, outcome)
        return torch.cat(
            [outcome, header.start.masked_fill(is_blind, NONE).expand(1, count, width)]
        )

    def _forecast(self, entries: Tensor, block: Block) -> Prediction:
        """The prediction at `entries`, where a negative one stands for a token."""
        is_given = entries < 0
        prediction = self._programs.prediction(entries.masked_fill(is_given, CERTAIN))
        given = FIRST_TOKEN_ENTRY - entries
        prediction.top = given.where(is_given, prediction.top)
        prediction.candidate = given.where(is_given, prediction.candidate)
        if (judged := prediction.token_probability) is not None:
            # The pass saw a mask where a guess has since written, so use that token's confidence.
            agrees = prediction.candidate == block.tokens
            prediction.token_probability = judged.maximum(prediction.confidence * agrees)
        return prediction

    def _take_step(
        self,
        block: Block,
        prediction: Prediction,
        options: Options,
        header: Header[Tensor],
        target: Tensor,
        in_block: Tensor,
    ) -> Tensor:
        """[planes, windows, width]. Masks hold the mask's id and padding is 0, so that equal
        outcomes compare equal."""
        skips = header.next_token > 0 if self._opens_blocks else None
        candidate = prediction.candidate
        outcome = self._programs.take_step(block, prediction, options, target, skips)
        is_token, is_open = _plane_numbers(outcome) == BLOCK.tokens, block.masked & ~block.span
        outcome = outcome.masked_fill(is_token & is_open, self._mask_id)
        if skips is not None:  # a NEXT_TOKEN window takes its candidate, and clears every flag
            outcome = outcome.where(~skips, candidate * is_token)
        return outcome * in_block

    def _keep(self, first_lanes: Tensor, upcoming: Tensor, depth: Tensor, outcome: Tensor) -> None:
        latest = torch.cat([upcoming, depth, outcome.permute(1, 2, 0).flatten(1)], dim=1)
        put_rows(self._lanes.latest, first_lanes, latest)


def _plane_numbers(planes: Tensor) -> Tensor:
    """[planes, 1, 1]. Choosing by it fuses into one kernel, which writing to a plane does not."""
    return torch.arange(planes.size(0), device=planes.device)[:, None, None]
