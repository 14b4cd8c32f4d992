"""The real scheduler under random arrivals, aborts, budgets and cache sizes."""

import random

import pytest
from vllm import SamplingParams

from tests.support.copies import DREAM, FAST, LLADA, SDAR
from tests.support.engines import Case, engine_on
from vllm_dllm.scheduler.fairness import CPU_SIZES, GPU_SIZES
from vllm_dllm.scheduler.geometry import Kind


def watch(engine, budget):
    """Checks every step's windows. Returns each request's longest wait once it has started."""
    scheduler, waits, last_turn = engine.scheduler, {}, {}
    denoiser = engine.runner.denoiser
    schedule, launch = scheduler.schedule, denoiser.launch

    def checked_schedule(*args):
        output = schedule(*args)
        assert output.total_num_scheduled_tokens <= budget
        last_turn.update(dict.fromkeys(output.num_scheduled_tokens, scheduler.current_step))
        held = [
            p
            for r in scheduler.running
            for p in scheduler.kv_cache_manager.get_block_ids(r.request_id)[0]
        ]
        pool = scheduler.kv_cache_manager.block_pool
        assert len(set(held)) + pool.get_num_free_blocks() == pool.num_gpu_blocks - 1
        for request in scheduler.running:
            wait = scheduler.current_step - last_turn[request.request_id]
            waits[request.request_id] = max(wait, waits.get(request.request_id, 0))
        return output

    def checked_launch(step, *args):
        assert step.windows.rows.sum() <= budget
        req_id_of = {slot: req_id for req_id, slot in denoiser.slots.of.items()}
        for slot, window in zip(step.slots, step.records, strict=True):
            end, layout = window.end, scheduler._demands[req_id_of[slot]].layout
            if window.kind == Kind.DENOISE:
                assert window.start <= window.block_start and end >= window.sub_end
            elif window.kind == Kind.WRITE and not layout.bidirectional:
                assert window.start % layout.block == end % layout.block == 0
            (pages,) = scheduler.kv_cache_manager.get_block_ids(req_id_of[slot])
            assert len(pages) * scheduler.block_size >= end
        launch(step, *args)

    scheduler.schedule, denoiser.launch = checked_schedule, checked_launch
    return waits


@pytest.mark.parametrize(("seed", "name"), list(enumerate([LLADA, SDAR, DREAM, FAST, SDAR, LLADA])))
def test_no_split_window_no_leaked_page_and_no_starved_request(small_copy, seed, name):
    rng, wide = random.Random(seed), name in (LLADA, DREAM)
    budget, seats = rng.randint(110, 150) if wide else rng.randint(48, 64), rng.randint(4, 12)
    limits = {"max_num_batched_tokens": budget, "max_num_seqs": seats, "max_model_len": 128}
    limits |= {"num_gpu_blocks_override": rng.randint(9, 24), "block_size": 16}
    limits |= {"async_scheduling": seed in (1, 2, 5)}
    limits |= {"scheduling_policy": "priority" if seed >= 4 else "fcfs"}
    with engine_on(small_copy(name), {"trace": False}, **limits) as engine:
        core, waits = engine.llm.llm_engine, watch(engine, budget)
        cases = engine.random_cases(24, seed)
        references = engine.references(cases)
        arriving, live, finished = list(enumerate(cases)), set(), {}
        while arriving or live:
            if arriving and rng.random() < 0.4:
                index, case = arriving.pop()
                prompt = {"type": "token", "prompt_token_ids": case.prompt}
                core.add_request(
                    str(index), prompt, case.params(), priority=(seed >= 4) * (index % 3)
                )
                live.add(index)
            if live and rng.random() < 0.03:
                live.remove(index := rng.choice(sorted(live)))
                core.abort_request([str(index)])
            for output in core.step() if live else ():
                if output.finished:
                    live.remove(index := int(output.request_id))
                    finished[index] = list(output.outputs[0].token_ids)
            assert engine.scheduler.current_step < 5000
        assert seed >= 4 or max(waits.values()) <= seats  # priorities may make others wait
        engine.assert_idle()
        assert len(finished) >= 10
        expected = references()
        assert all(tokens == expected[index].tokens for index, tokens in finished.items())


@pytest.mark.parametrize("wide_first", [True, False])
def test_a_long_canvas_and_short_requests_take_turns(small_copy, wide_first):
    keys, endless = {"decoding": "fixed", "block_length": 8}, {"ignore_eos": True}
    wide = Case([1] * 112, 16, keys | {"cache": "none", "tokens_per_step": 4}, endless)  # all rows
    with engine_on(small_copy(LLADA), max_num_batched_tokens=128) as engine:
        core, ended = engine.llm.llm_engine, {}

        def add(name, case):
            core.add_request(
                name, {"type": "token", "prompt_token_ids": case.prompt}, case.params()
            )

        for step in range(40):
            if step == (0 if wide_first else 5):
                add("wide", wide)
            add(f"short {step}", Case([2], 2, keys | {"tokens_per_step": 4}, endless))
            ended |= {output.request_id: step for output in core.step() if output.finished}
    assert ended["wide"] <= (0 if wide_first else 5) + 2 * 4 + 2
    assert max(ended[f"short {step}"] - step for step in range(30)) <= 8


def test_a_request_with_many_wide_answers_leaves_seats_and_passes_to_a_short_one(small_copy):
    keys, endless = {"decoding": "fixed", "block_length": 8}, {"ignore_eos": True}
    wide = Case([1] * 504, 8, keys | {"cache": "none", "tokens_per_step": 2}, endless)
    many = SamplingParams(n=6, max_tokens=8, extra_args=wide.keys, temperature=1, **endless)
    limits = {"max_model_len": 512, "max_num_batched_tokens": 2048, "max_num_seqs": 4}
    with engine_on(small_copy(LLADA), {"trace": False}, **limits) as engine:
        core, rows = engine.llm.llm_engine, engine.scheduler.decoding_stats.totals["fixed"]
        core.add_request("many", {"type": "token", "prompt_token_ids": wide.prompt}, many)
        core.step()
        before, short = rows["rows"], Case([2], 8, keys, endless)
        core.add_request("short", {"type": "token", "prompt_token_ids": [2]}, short.params())
        ended = [output.request_id for _ in range(8) for output in core.step() if output.finished]
        assert ended == ["short"]  # one token a pass, and it missed none
        sizes = CPU_SIZES if engine.runner.device.type == "cpu" else GPU_SIZES
        assert rows["rows"] - before <= 8 * (sizes.free + 9)
        ended = [output.request_id for _ in range(30) for output in core.step() if output.finished]
        assert ended == ["many"]

        core.add_request("dropped", {"type": "token", "prompt_token_ids": wide.prompt}, many)
        core.step()
        core.abort_request(["dropped"])
        assert engine.scheduler.get_request_counts() == (0, 0)
        engine.assert_idle()
