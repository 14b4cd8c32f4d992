"""A policy's two programs for requests that look ahead. Each runs once for each depth.

A *chain* is a request's real window and the windows of its guesses. `_check` takes the policy's
true step in one of them, if the step before gave what that window assumed. Afterwards `_guess`
takes further steps on copies of the state, going by a *forecast*: the newest prediction that there
is for each position. Its outcomes are the next pass's guesses.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.model_executor.step import policy_plans
from vllm_dllm.model_executor.step.launcher import Launch
from vllm_dllm.model_executor.step.policy_plans import Header, PassPlan, Upcoming
from vllm_dllm.model_executor.step.policy_runner import (
    PACKED_PLACE,
    PolicyRunner,
    Program,
    is_unsure,
    put_rows,
)
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.step import (
    ANSWER,
    ASSUMED,
    CERTAIN,
    MASKED,
    MISSED,
    PENDING,
    PLANES,
    READS,
    TOKENS,
    UNREAD,
    UNSURE,
    Group,
)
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

        self.spare = slots.lanes
        # By first lane: whether every step so far gave what the next window assumed.
        self.on_track = table(1, dtype=torch.bool)
        # By first lane: the newest block's index in `Upcoming`, the depth of the last true step,
        # and then that block's planes, interleaved.
        self.latest = table(_BEFORE_PLANES + PLANES * width)
        self.forecasts = table(policy_plans.horizon(width))  # by lane


class ChainRunner:
    def __init__(self, runner: PolicyRunner, lanes: Lanes) -> None:
        self._runner, self._lanes, model = runner, lanes, runner.policy.model
        self._opens_blocks = model.pattern.opens_blocks
        planes = np.append(runner.step_planes, ASSUMED + np.arange(PLANES))
        self._check_program = Program(
            "check", self._check, planes, runner.result_planes, policy_plans.horizon
        )
        self._guess_program = Program(
            "guess", self._guess, planes[:0], PLANES + 1, lambda _: policy_plans.UPCOMING_SIZE
        )

    def plan_check(self, plan: PassPlan, group: Group) -> Launch:
        return self._runner.launch(self._check_program, plan, group, plan.forecasts)

    def plan_guesses(self, plan: PassPlan, group: Group) -> Iterator[tuple[np.ndarray, Launch]]:
        """For a group of real windows: the members and the launch of each depth."""
        quotas = plan.step.windows.quota[group.members]
        for depth in range(1, quotas.max() + 1):
            deep = group._replace(members=group.members[quotas >= depth])
            parts = plan.upcoming, plan.headers_to_guess(depth)
            yield deep.members, self._runner.launch(self._guess_program, plan, deep, *parts)

    def idle_launches(
        self, count: int, width: int, settings: Sequence[Mapping[str, Any]], captured: bool = False
    ) -> Iterator[Launch]:
        usual = count, width, settings, captured
        forecast = np.full((1, policy_plans.horizon(width)), UNREAD)
        yield self._runner.idle_launch(self._check_program, *usual, forecast)
        yield self._runner.idle_launch(
            self._guess_program, *usual, policy_plans.idle_upcoming(width)
        )

    def _check(self, packed: Tensor, header: Header, options: Options, forecast: Tensor) -> Tensor:
        runner, lanes = self._runner, self._lanes
        in_block = torch.arange(packed.size(2), device=packed.device) < header.length
        holds = lanes.on_track.index_select(0, header.first_lane[:, 0])
        if runner.alters_embeddings:
            # The window ran on embeddings made from the guess's state. The true state must agree.
            sources = header.slot, header.state_row
            true, assumed = (runner.embedded(packed, header, options, row) for row in sources)
            holds &= ((true == assumed).all(2) | ~in_block).all(1, keepdim=True)
        reached = holds | (header.depth == 0)

        block = runner.block(packed, header, header.slot)
        prediction = runner.prediction(packed[PACKED_PLACE])
        unsure = is_unsure(block, prediction, header)
        taken = reached & ~unsure
        target = header.target.where(taken, runner.slots.spare)
        outcome = self._take_step(block, prediction, options, header, target, in_block)
        runner.remember(packed, target == header.slot)
        as_assumed = (outcome == packed[-PLANES:]).all(0).all(1, keepdim=True)
        lanes.on_track.index_copy_(0, header.target_lane[:, 0], taken & as_assumed)
        # An unsure step is kept too, so that the guesses have a start. The host will drop them.
        first_lanes = header.target_lane.where(reached, lanes.spare)
        self._keep(first_lanes, header.upcoming, header.depth, outcome)
        put_rows(lanes.forecasts, header.lane, forecast)
        verdict = (unsure * UNSURE).where(reached, MISSED)
        return torch.cat([outcome, runner.remarks(block, prediction, verdict)])

    def _guess(self, packed: Tensor, header: Header, options: Options, upcoming: Tensor) -> Tensor:
        """Returns the fields of `Blocks`, and then a plane with the block's start, or NONE if the
        forecast lacked a position that the policy reads."""
        runner, (_, count, width) = self._runner, packed.shape
        latest = self._lanes.latest[:, : _BEFORE_PLANES + PLANES * width].index_select(
            0, header.first_lane[:, 0]
        )
        place, depth, last = latest.split([1, 1, PLANES * width], dim=1)
        planes = last.view(count, width, PLANES).permute(2, 0, 1)

        # A finished block gives way to the next, whose shape the host has worked out.
        fresh = (planes[MASKED] + planes[PENDING]).sum(1, keepdim=True) == 0
        place = place + fresh
        shapes = upcoming.view(count, -1, len(Upcoming._fields))
        own = torch.arange(count, device=packed.device)[:, None]
        shape = Upcoming(*shapes[own, place].unbind(2))
        columns = torch.arange(width, device=packed.device)
        in_block = columns < shape.length
        masks = fresh & in_block & (columns >= shape.first_mask)
        tokens = planes[TOKENS].masked_fill(masks, runner.policy.model.mask_id)
        plane = _plane_numbers(planes)
        opened = masks & ((plane == MASKED) | (plane == ANSWER) | (plane == READS))
        planes = torch.where(plane == TOKENS, tokens, planes.where(~fresh, opened))

        header = header._replace(fresh=fresh, step=header.step + depth, **shape.of_header())
        block = runner.block(planes, header, header.state_row)
        # Go by the window that ran this same step on a wrong guess, or else by the deepest. It had
        # this step's noise, and nearly its input.
        lane = header.first_lane + (depth + header.depth).minimum(header.last_depth)
        at = (shape.offset + columns).clamp(max=policy_plans.horizon(width) - 1)
        places = self._lanes.forecasts[lane, at]
        # The likeliest outcome of a verification is that every draft passes.
        places = torch.where(block.span, policy_plans.certain(block.tokens), places)
        wanted = planes[READS] > 0
        is_blind = (wanted & (places == UNREAD)).any(1, keepdim=True)

        prediction = self._forecast(places * wanted, block)
        outcome = self._take_step(block, prediction, options, header, header.target, in_block)
        self._keep(header.target_lane, place, depth, outcome)
        return torch.cat(
            [outcome, header.start.masked_fill(is_blind, NONE).expand(1, count, width)]
        )

    def _forecast(self, places: Tensor, block: Block) -> Prediction:
        """The prediction at `places`, where a negative one stands for a `certain` token."""
        is_given = places < 0
        prediction = self._runner.prediction(places.masked_fill(is_given, CERTAIN))
        given = policy_plans.certain(places)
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
        header: Header,
        target: Tensor,
        in_block: Tensor,
    ) -> Tensor:
        """[planes, windows, width]. Masks hold the mask's id and padding is 0, so that equal
        outcomes compare equal."""
        opens = header.opens > 0 if self._opens_blocks else None
        candidate = prediction.candidate
        outcome = self._runner.take_step(block, prediction, options, target, skips=opens)
        is_token, is_open = _plane_numbers(outcome) == TOKENS, block.masked & ~block.span
        outcome = outcome.masked_fill(is_token & is_open, self._runner.policy.model.mask_id)
        if opens is not None:  # a NEXT_TOKEN window takes its candidate, and clears every flag
            outcome = outcome.where(~opens, candidate * is_token)
        return outcome * in_block

    def _keep(self, first_lanes: Tensor, place: Tensor, depth: Tensor, outcome: Tensor) -> None:
        latest = torch.cat([place, depth, outcome.permute(1, 2, 0).flatten(1)], dim=1)
        put_rows(self._lanes.latest, first_lanes, latest)


def _plane_numbers(planes: Tensor) -> Tensor:
    """[planes, 1, 1]. Choosing by it fuses into one kernel, which writing to a plane does not."""
    return torch.arange(planes.size(0), device=planes.device)[:, None, None]
