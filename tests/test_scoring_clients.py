"""Scoring through the server and through lm-evaluation-harness."""

import gc
import json
from pathlib import Path

import lm_eval.tasks
import pytest
from tokenizers import Tokenizer
from vllm.distributed import cleanup_dist_env_and_memory

from tests.likelihoods import Definitions, close_to
from tests.servers import CONTEXT, SORT
from tests.test_startup import config_of
from vllm_dllm.checkpoints import checkpoint_path
from vllm_dllm.cli.main import main
from vllm_dllm.scoring.harness import DiffusionLM

ROOT = Path(__file__).parents[1]


def likelihood(api, **body):
    return api.post("/v1/likelihood", {"prompts": SORT.prompt, **body})


def encode(api, text):
    return Tokenizer.from_file(str(checkpoint_path(api.name) / "tokenizer.json")).encode(text).ids


def test_the_server_scores_as_the_definitions_do(api):
    definitions = Definitions(config_of(api.name))
    prompt, answer = encode(api, SORT.prompt), encode(api, SORT.answer)
    continuations = [answer[:3], answer[5:8], []]
    reply = likelihood(api, continuations=continuations, method="bound", model="careful").json()
    expected = [definitions.bound(prompt, own) for own in continuations]
    assert reply.pop("log_likelihoods") == close_to(expected)
    assert reply == {"model": "careful", "method": "bound", "continuation_tokens": [3, 3, 0]}
    assert api.server.metric("vllm:dllm_rows_total", policy="score") > 0

    reply = likelihood(api, continuations=[SORT.answer, SORT.answer[::-1]], samples=8).json()
    assert reply["method"] == ("bound" if api.name == "tiny-llada" else "left_to_right")
    assert reply["log_likelihoods"][0] > reply["log_likelihoods"][1]


def test_echo_has_logprobs_on_a_block_causal_model_alone(api):
    body = {"model": "model", "prompt": SORT.prompt, "echo": True, "logprobs": 1, "max_tokens": 0}
    reply = api.post("/v1/completions", body)
    if api.name == "tiny-llada":
        assert reply.status_code == 400 and "/v1/likelihood" in reply.json()["error"]["message"]
        return
    prompt, definitions = encode(api, SORT.prompt), Definitions(config_of(api.name))
    expected = [definitions.left_to_right(prompt[:i], [prompt[i]]) for i in range(1, len(prompt))]
    first, *others = reply.json()["choices"][0]["logprobs"]["token_logprobs"]
    assert first is None and others == close_to(expected)
    chunks = list(api.complete(echo=True, logprobs=0, stream=True))
    assert chunks[0].choices[0].logprobs.token_logprobs[1 : len(prompt)] == close_to(expected)
    assert "".join(chunk.choices[0].text for chunk in chunks) == SORT.prompt + api.text()


def test_the_route_names_what_is_wrong(api):
    refused = [
        ({"continuations": [[5] * CONTEXT]}, 400, "the context has room for 256"),
        ({"continuations": SORT.answer, "method": "bound", "model": "quick"}, 400, "max_rows is"),
        ({"continuations": "a", "samples": 10**6}, 400, "samples must be"),
        ({"continuations": "a", "guidance": float("inf")}, 400, "guidance"),
        ({"continuations": "\ud800"}, 400, "continuations"),
        ({"continuations": [[-1]]}, 400, "token id -1"),
        ({"continuations": ["a"] * 1025}, 400, "1024 pairs"),
        ({"continuation": "a"}, 400, "continuation"),
        ({"continuations": "a", "model": "other"}, 404, "does not exist"),
    ]
    for body, status, cause in refused:
        reply = likelihood(api, **body)
        assert reply.status_code == status and cause in reply.json()["error"]["message"], body
    assert SORT.accepts(api.text())


@pytest.fixture
def harness(tmp_path, monkeypatch):
    """Runs the command in this process, and stops its engine afterwards."""
    models, initialise = [], DiffusionLM.__init__

    def initialise_and_keep(self, *args, **kwargs):
        initialise(self, *args, **kwargs)
        models.append(self)

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(DiffusionLM, "__init__", initialise_and_keep)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    # Each of these takes many seconds: an index of the harness's tasks, and a list of packages.
    index = lm_eval.tasks.TaskManager.__init__
    only_ours = {"include_defaults": False}
    monkeypatch.setattr(
        lm_eval.tasks.TaskManager, "__init__", lambda *a, **k: index(*a, **k | only_ours)
    )
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    monkeypatch.setattr("lm_eval.api.metrics.bootstrap_stderr", lambda *_, **__: 0.0)

    def run(model_args):
        flags = ["--tasks", "sort_choice,sort_likelihood", "--include_path", "examples/lm_eval"]
        flags += ["--limit", "3", "--output_path", str(tmp_path), "--model_args", model_args]
        assert main(["lm-eval", *flags]) == 0
        (results,) = tmp_path.glob("*/results*.json")
        return json.loads(results.read_bytes())["results"], models[0]

    yield run
    for model in models:
        model.model.llm_engine.engine_core.shutdown()
    gc.unfreeze()
    cleanup_dist_env_and_memory()


@pytest.mark.parametrize("name", ["tiny-llada", "tiny-sdar"])
def test_the_harness_runs_likelihood_tasks(harness, name):
    results, model = harness(f"pretrained={name},samples=8,max_model_len=128")
    assert results["sort_choice"]["acc,none"] == 1
    assert results["sort_likelihood"]["acc,none"] == 1
    assert 1 <= results["sort_likelihood"]["perplexity,none"] < 2

    rolling = lm_eval.api.instance.Instance("loglikelihood_rolling", {}, (SORT.prompt * 12,), 0)
    assert model.loglikelihood_rolling([rolling])[0] < -12
    fits = [5] * 127
    cut, whole = model._loglikelihood_tokens([(None, [6, 6, *fits], [7]), (None, fits, [7])])
    assert cut == whole
