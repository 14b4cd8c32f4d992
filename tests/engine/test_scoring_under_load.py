"""Scoring beside generation, as on a GPU: with overlap, recorded graphs and too few pages."""

import pytest

import vllm_dllm
from tests.support.copies import DREAM, SDAR
from tests.support.engines import Case
from tests.support.likelihoods import Definitions, assert_prompt_logprobs, close_to, text
from tests.support.recorded import recorded_engine_on


def preempt_while_scoring(engine, monkeypatch):
    """Scoring takes its pages at once, so it is seldom the victim. Make each request one, once."""
    scheduler, victims = engine.scheduler, set()

    def schedule(*args, schedule=scheduler.schedule):
        for request in list(scheduler.running):
            req_id = request.request_id
            if req_id in engine.runner.scorer.jobs and req_id not in victims:
                victims.add(req_id)
                scheduler.running.remove(request)
                scheduler._preempt_request(request, 0.0)
        return schedule(*args)

    monkeypatch.setattr(scheduler, "schedule", schedule)
    return victims


@pytest.mark.parametrize("name", [DREAM, SDAR])
def test_scores_and_answers_are_unchanged_by_each_other(small_copy, name, monkeypatch):
    limits = {"num_gpu_blocks_override": 11, "block_size": 16, "max_model_len": 96}
    limits |= {"max_num_seqs": 4, "max_num_batched_tokens": 96 if name == DREAM else 32}
    with recorded_engine_on(small_copy(name), {"block_length": 4}, **limits) as engine:
        engine.definitions, victims = (
            Definitions(engine.config),
            preempt_while_scoring(engine, monkeypatch),
        )
        cases = [Case(text(9 + 11 * i), 12, {}, {"logprobs": 1}) for i in range(4)]
        prompt, continuation = text(38), text(3 if name == DREAM else 6)
        options = {"method": "bound", "guidance": 0.5 if name == DREAM else 0}
        expected = engine.definitions.bound(prompt, continuation, options["guidance"])

        answers, step = {}, engine.llm.llm_engine.step

        def step_and_keep_the_answers():
            outputs = step()
            answers.update({o.request_id: o for o in outputs if o.request_id.startswith("case")})
            return [output for output in outputs if output.request_id not in answers]

        for index, case in enumerate(cases):
            inputs = {"type": "token", "prompt_token_ids": case.prompt}
            engine.llm.llm_engine.add_request(f"case {index}", inputs, case.params())
        with monkeypatch.context() as patch:
            patch.setattr(engine.llm.llm_engine, "step", step_and_keep_the_answers)
            scores = vllm_dllm.score(engine.llm, prompt, continuation, **options)
        assert scores == close_to([expected]) and victims
        for index, case in enumerate(cases):
            answer = answers[f"case {index}"].outputs[0]
            assert list(answer.token_ids) == engine.reference(case).tokens
            assert [next(iter(entry)) for entry in answer.logprobs] == list(answer.token_ids)

        if name != DREAM:
            assert_prompt_logprobs(engine, cases[::-1])
        engine.assert_idle()
        assert not engine.runner.scorer.jobs
