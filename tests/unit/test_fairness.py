"""The sharing of passes, as arithmetic. test_scheduler_properties.py runs it in an engine."""

import random
from itertools import cycle, repeat

import pytest

from vllm_dllm.scheduler.fairness import GPU_SIZES, FairShare

FREE_ROWS, ROWS_FOR_ANSWERS, ROWS_FOR_A_CHUNK = GPU_SIZES


class Passes:
    """Requests that never end, each with an endless series of window widths."""

    def __init__(self):
        self.share, self.widths, self.next_rows = FairShare(), {}, {}

    def add(self, name, widths, n=1, priority=0):
        for index in range(n):
            assert self.share.add(f"{name} {index}", name, priority, max(widths), room=1000)
            self.widths[f"{name} {index}"] = series = cycle(widths)
            self.next_rows[f"{name} {index}"] = next(series)

    def run(self):
        self.share.start_pass(self.widths)
        scheduled = {}
        for req_id, rows in list(self.next_rows.items()):
            if self.share.allows(req_id, rows):
                self.share.take(req_id, rows)
                scheduled[req_id] = self.next_rows.pop(req_id)  # and go to the back
                self.next_rows[req_id] = next(self.widths[req_id])
        self.share.charge(scheduled)
        return scheduled

    def rows_of(self, name, passes):
        runs = [self.run() for _ in range(passes)]
        return [sum(rows for key, rows in run.items() if key.startswith(name)) for run in runs]


@pytest.mark.parametrize(("rows", "n"), [(1024, 1), (1024, 16), (32, 64), (4000, 2)])
def test_a_heavy_customer_gets_the_allowance_and_no_more(rows, n):
    passes = Passes()
    passes.add("heavy", [rows], n)
    assert all(rows <= used < ROWS_FOR_ANSWERS + rows for used in passes.rows_of("heavy", 5))
    passes.add("short", [32])
    heavy = passes.rows_of("heavy", 640)
    assert heavy[0] <= FREE_ROWS  # the newcomer does not share its first pass with a wide window
    assert sum(heavy) == pytest.approx(640 * FREE_ROWS, rel=0.05)
    assert passes.rows_of("short", 50) == list(repeat(32, 50))


def test_similar_requests_all_run_in_every_pass():
    passes, rng = Passes(), random.Random(0)
    for step in range(300):
        if step % 7 == 0:  # each block starts with the whole canvas, then runs alone
            passes.add(f"request {step}", [rng.randint(2000, 2500), *[32] * rng.randint(7, 9)])
        assert len(passes.run()) == len(passes.widths)


def test_the_answers_of_one_request_run_together():
    passes = Passes()
    passes.add("one", [32], n=16)
    assert passes.rows_of("one", 10) == [16 * 32] * 10


def test_nobody_waits_for_a_less_urgent_customer():
    passes = Passes()
    passes.add("urgent", [1024], priority=0)
    passes.add("short", [32], priority=1)
    passes.add("idle", [1024], priority=2)
    assert passes.rows_of("urgent", 16) == [1024] * 16
    assert sum(passes.rows_of("idle", 16)) == 2 * 1024


def test_answers_past_a_customers_seats_are_parked_until_others_end():
    share = FairShare()
    assert [share.add(str(i), "many", 0, 32, room=4) for i in range(6)] == [True] * 3 + [False] * 3
    share.remove("3")
    assert share.unpark() == []
    share.remove("0")
    assert (share.unpark(), share.num_parked) == (["4"], 1)
    for req_id in "1245":
        share.remove(req_id)
    share.unpark(), share.start_pass([])
    assert vars(share) == vars(FairShare())


@pytest.mark.parametrize(
    ("prompts", "scores", "waits"), [(1, False, 0), (2, False, 1), (1, True, 1)]
)
def test_only_one_prompts_prefill_is_free(prompts, scores, waits):
    share = FairShare()
    for index in range(prompts):
        share.add(f"long {index}", "long", 0, 32, room=100, scores=scores)
    share.add("short", "short", 0, 32, room=100)
    share.charge({"long 0": 2000, "short": 32})
    share.start_pass(["long 0", "short"])
    assert share.allows("long 0", 2000) != waits
    assert share.longest_chunk("long 0", 2000) == (ROWS_FOR_A_CHUNK if waits else 2000)


def test_wide_requests_of_one_pass_get_no_more_than_one_long_request():
    share, wide_passes = FairShare(), 0
    share.add("short", "short", 0, 32, room=8)
    share.add("wide 0", "wide 0", 0, 1024, room=8)
    for _ in range(640):
        wide, scheduled = f"wide {wide_passes}", {"short": 32}
        share.start_pass(["short"])
        assert share.allows("short", 32)
        if share.allows(wide, 1024):
            scheduled[wide] = 1024
        share.charge(scheduled)
        if wide in scheduled:
            share.remove(wide)
            wide_passes += 1
            share.add(f"wide {wide_passes}", f"wide {wide_passes}", 0, 1024, room=8)
    assert wide_passes * 1024 == pytest.approx(640 * FREE_ROWS, rel=0.05)

    share.remove("short")
    share.start_pass([])
    assert share.allows(f"wide {wide_passes}", 1024)  # alone, it waits for nobody
