"""What the start times for `lookahead=auto`. The times themselves are not tested."""

from collections import Counter

import pytest

from tests.support.copies import LLADA, LLADA2, SDAR
from tests.support.engines import engine_on
from vllm_dllm.kernels.attention import Sight
from vllm_dllm.model_executor import costs


@pytest.mark.parametrize(("name", "last_size"), [(SDAR, 64), (LLADA2, 256)])
def test_timing_goes_on_past_the_steep_part_only_with_experts(
    small_copy, monkeypatch, name, last_size
):
    def rising_and_then_flat(denoiser, backbone, rows):
        return {4: 0.01, 16: 0.02, 32: 0.03}.get(len(rows.input_ids), 0.04)

    monkeypatch.setattr(costs, "_seconds_of_pass", rising_and_then_flat)
    with engine_on(small_copy(name), max_num_batched_tokens=256) as engine:
        assert engine.runner.denoiser.lookahead.quotas.costs.rows[-2] == last_size


def test_the_timed_guesses_embed_and_see_cached_keys_after_their_block(small_copy, monkeypatch):
    def noting_rows(denoiser, backbone, rows, timed=costs._seconds_of_pass):
        sight = Sight(*rows.sight)
        seen.add((int(sight.visible_end[0]), bool(sight.hole_end[0])))
        return timed(denoiser, backbone, rows)

    def noting_launches(launches):
        passes.append(Counter(each.name.kind for each in launches if each.name))
        upload(launches)

    with engine_on(small_copy(LLADA), {"policies": "asrd"}) as engine:
        launcher, seen, passes = engine.runner.denoiser.launcher, set(), []
        upload, launcher.upload = launcher.upload, noting_launches
        monkeypatch.setattr(costs, "_seconds_of_pass", noting_rows)
        engine.runner.try_the_model()
    assert seen == {(0, False), (256, False), (256, True)}
    assert {"embedding": 3, "check": 3, "guess": 2} in passes
