"""vLLM's executors give the tokens of one process. `-m cluster` runs the slower layouts."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import httpx
import pytest
from vllm import EngineArgs
from vllm.sampling_params import StructuredOutputsParams

import vllm_dllm
from scripts.local_server import local_server
from tests.support.clusters import on_ray, on_two_nodes
from tests.support.copies import LLADA2, LLADA_MOE, SDAR, SDAR_MOE
from tests.support.engines import Case, engine_on
from vllm_dllm.frontend.startup.config_hook import DiffusionConfigHook

SIZES = ["--dtype=float32", "--max-model-len=256", "--max-num-seqs=8"]
SIZES += ["--kv-cache-memory-bytes=32M", "--worker-extension-cls=tests.support.clusters.RankProbe"]
PATTERN = "[0-9]{5}[a-f]{5}"
SCORED = [1, 2, 3], [[4, 5, 6, 7, 8], [9, 10]]
GEMMA = "gemma"  # the name of its fixture
slower = pytest.mark.cluster


@cache
def in_one_process(folder):
    with engine_on(folder) as engine:
        cases = engine.random_cases(10, seed=9)
        # For logprobs, every rank must join in once more.
        cases[::3] = [replace(c, sampling=c.sampling | {"logprobs": 1}) for c in cases[::3]]
        digits = {"structured_outputs": StructuredOutputsParams(regex=PATTERN)}
        cases.append(Case([1, 2, 3], 20, {"lookahead": "auto"}, digits))
        answers = engine.run(cases)
        return cases, answers, vllm_dllm.score(engine.llm, *SCORED)


def post(server, path, body, replica=None):
    headers = {} if replica is None else {"X-data-parallel-rank": str(replica)}
    reply = httpx.post(server.url + path, json=body, headers=headers, trust_env=False, timeout=90)
    assert reply.is_success, server.log.read_text()[-6000:]
    return reply.json()


def assert_same_answer(server, case, answer, replica):
    body = {"prompt": case.prompt, "max_tokens": case.max_tokens, "vllm_xargs": case.keys}
    body |= {"temperature": 0, "return_token_ids": True, **case.sampling}
    if "structured_outputs" in body:
        body["structured_outputs"] = {"regex": PATTERN}
    (choice,) = post(server, "/v1/completions", body, replica)["choices"]
    assert choice["token_ids"] == list(answer.token_ids), case
    if answer.logprobs:
        alone = [top[t].logprob for t, top in zip(answer.token_ids, answer.logprobs, strict=True)]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(alone, abs=0.01)


@pytest.mark.parametrize(
    ("launch", "name", "tensor", "data", "flags"),
    [
        (on_two_nodes, LLADA2, 2, 1, "--async-scheduling"),
        (on_two_nodes, LLADA_MOE, 1, 2, "--enable-expert-parallel --async-scheduling"),
        pytest.param(local_server, GEMMA, 2, 1, "--decoding=renoise", marks=slower),
        pytest.param(
            on_two_nodes, GEMMA, 2, 2, "--decoding=renoise --enable-expert-parallel", marks=slower
        ),
        pytest.param(local_server, LLADA2, 2, 1, "--enable-expert-parallel", marks=slower),
        pytest.param(on_two_nodes, SDAR, 1, 2, "", marks=slower),
        pytest.param(on_two_nodes, LLADA_MOE, 2, 1, "", marks=slower),
        pytest.param(on_two_nodes, LLADA2, 1, 2, "", marks=slower),
        pytest.param(on_two_nodes, LLADA2, 2, 2, "--enable-expert-parallel", marks=slower),
        pytest.param(on_two_nodes, SDAR_MOE, 2, 2, "--enable-expert-parallel", marks=slower),
        pytest.param(on_ray, LLADA2, 2, 1, "--async-scheduling", marks=slower),
        pytest.param(
            on_ray,
            SDAR_MOE,
            1,
            2,
            "--enable-expert-parallel --data-parallel-backend=ray",
            marks=slower,
        ),
    ],
)
def test_a_layout_gives_the_tokens_of_one_process(
    small_copy, request, launch, name, tensor, data, flags
):
    folder = request.getfixturevalue(name) if name == GEMMA else small_copy(name)
    cases, answers, scores = in_one_process(folder)
    sizes = f"--tensor-parallel-size={tensor}", f"--data-parallel-size={data}"
    with launch(folder, *SIZES, *sizes, *flags.split(), VLLM_SERVER_DEV_MODE="1") as server:

        def ask(index):
            assert_same_answer(server, cases[index], answers[index], replica=index % data)

        ask(0), ask(1)  # alone, so that the other replica's experts have no request of their own
        with ThreadPoolExecutor(len(cases) + 1) as pool:
            body = {"prompts": SCORED[0], "continuations": SCORED[1]}
            scored = pool.submit(post, server, "/v1/likelihood", body)
            list(pool.map(ask, range(len(cases))))
        assert scored.result()["log_likelihoods"] == pytest.approx(scores, abs=0.01)
        for replica in range(data):
            guesses = server.metric("vllm:dllm_guesses_total", engine=str(replica))
            assert (guesses > 0) == (name != GEMMA)

        ranks = post(server, "/collective_rpc", {"method": "probe"})["results"]  # of one replica
        experts = 0 if name == SDAR else 8
        held = experts // (tensor * data) if "--enable-expert-parallel" in flags else experts
        assert [rank["experts"] for rank in ranks] == [held] * tensor
        assert all(rank["costs"] == ranks[0]["costs"] for rank in ranks)
        splits_a_model = data == 1 and launch is not local_server
        assert len({rank["parent"] for rank in ranks}) == (tensor if splits_a_model else 1)


def test_nodes_with_other_settings_stop_the_start(small_copy):
    """Ranks that time other policies would wait for each other, and other seeds give other rows."""
    other = ["--seed=1", '--decoding-config={"policies": ["fixed"]}']
    named = "--decoding-config is {} on rank 0 .* list of policies is .* --seed is 0 on rank 0"
    nodes = on_two_nodes(small_copy(SDAR), *SIZES, "--tensor-parallel-size=2", second_node=other)
    with pytest.raises(RuntimeError, match=named), nodes:
        pass


@pytest.mark.no_engine
@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ({"ubatch_size": 2}, "--ubatch-size"),
        ({"enable_fault_tolerance": True}, "fault tolerance"),
        ({"enable_elastic_ep": True}, "elastic expert parallelism"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(small_copy, args, complaint):
    """They are set afterwards, since vLLM itself refuses some of them on a CPU."""
    config = EngineArgs(model=str(small_copy(SDAR_MOE))).create_engine_config()
    vars(config.parallel_config).update(args)
    with pytest.raises(ValueError, match=complaint):
        DiffusionConfigHook.verify_and_update_config(config)
