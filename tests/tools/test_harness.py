"""lm-evaluation-harness on the tasks in examples/lm_eval, with our model type and its own."""

import gc
import json
from functools import wraps

import lm_eval.tasks
import pytest
from lm_eval.models.vllm_causallms import VLLM
from lm_eval.utils import simple_parse_args_string
from vllm.distributed import cleanup_dist_env_and_memory

from tests.support import ROOT
from tests.support.servers import SORT
from vllm_dllm.checkpoints import checkpoint_path
from vllm_dllm.decoding.presets import read_preset
from vllm_dllm.scoring.model_args import BadModelArgs, with_setting
from vllm_dllm.tools.cli.main import main


@pytest.fixture
def harness(tmp_path, monkeypatch):
    """Runs the command in this process, and stops its engine afterwards."""
    models, initialise = [], VLLM.__init__

    @wraps(initialise)
    def initialise_and_keep(self, *args, **kwargs):
        initialise(self, *args, **kwargs)
        models.append(self)

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(VLLM, "__init__", initialise_and_keep)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    # Each of these takes many seconds: an index of the harness's tasks, and a list of packages.
    index = lm_eval.tasks.TaskManager.__init__
    only_ours = {"include_defaults": False}
    monkeypatch.setattr(
        lm_eval.tasks.TaskManager, "__init__", lambda *a, **k: index(*a, **k | only_ours)
    )
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    monkeypatch.setattr("lm_eval.api.metrics.bootstrap_stderr", lambda *_, **__: 0.0)

    def run(tasks, model_args, *flags):
        paths = ["--include_path", "examples/lm_eval", "--output_path", str(tmp_path)]
        assert main(["lm-eval", "--tasks", tasks, "--model_args", model_args, *paths, *flags]) == 0
        (results,) = tmp_path.glob("*/results*.json")
        return json.loads(results.read_bytes()), models

    yield run
    for model in models:
        model.model.llm_engine.engine_core.shutdown()
    gc.unfreeze()
    cleanup_dist_env_and_memory()


@pytest.mark.parametrize("name", ["tiny-llada", "tiny-sdar"])
def test_the_harness_runs_likelihood_tasks_and_counts_the_passes_of_others(harness, name):
    model_args = f"pretrained={name},samples=8,max_model_len=128"
    model_args += ",decoding=fixed:tokens_per_step=4,block_length=16"
    written, (model,) = harness("sort_choice,sort_likelihood,sort", model_args, "--limit", "3")
    results, by_task = written["results"], written["config"]["decoding_by_task"]
    assert list(by_task) == ["sort"] and (sort := by_task["sort"])["answers"] == 3
    assert sort["options"].items() >= {"decoding": "fixed", "block_length": 16}.items()
    assert 2 < sort["tokens_per_pass"] == sort["tokens"] / sort["forward_passes"] <= 4
    assert sort["rows"] > 8 * sort["forward_passes"]
    assert results["sort_choice"]["acc,none"] == 1
    assert results["sort_likelihood"]["acc,none"] == 1
    assert 1 <= results["sort_likelihood"]["perplexity,none"] < 2

    rolling = lm_eval.api.instance.Instance("loglikelihood_rolling", {}, (SORT.prompt * 12,), 0)
    assert model.loglikelihood_rolling([rolling])[0] < -12
    fits = [5] * 127
    cut, whole = model._loglikelihood_tokens([(None, [6, 6, *fits], [7]), (None, fits, [7])])
    assert cut == whole


@pytest.mark.no_engine
def test_decoding_keys_are_told_from_other_model_args():
    def keys_of(text, *own):
        arguments = with_setting(simple_parse_args_string(f"max_num_seqs=4,{text}"), own)
        assert arguments.keys() == {"max_num_seqs", "additional_config"}
        return arguments["additional_config"]["decoding"]

    given = keys_of("decoding=asrd:guidance=0.1,probe=0,cache=none", "guidance")
    assert given == {"decoding": "asrd", "guidance": "0.1", "probe": 0, "cache": "none"}
    assert keys_of("decoding=asrd-mask,threshold=0.5") == read_preset("asrd-mask") | {
        "threshold": 0.5
    }
    assert keys_of("block_length=8") == {"block_length": 8}
    for text, complaint in {
        "decoding=asrd": "guidance is both an argument of the model and an option of asrd",
        "decoding=asdr": "Unknown decoding 'asdr'",
        "decoding=dico,windw=3": "Unknown option 'windw' for decoding 'dico'",
        "decoding=absent.json": "cannot read 'absent.json'",
        "max_modl_len=8": "Neither the harness nor vLLM takes 'max_modl_len'",
    }.items():
        with pytest.raises(BadModelArgs, match=complaint):
            keys_of(text, "guidance")


def test_the_harness_drives_the_plugin_offline(harness):
    model = {"pretrained": str(checkpoint_path("tiny-llada"))}
    model["additional_config"] = {"decoding": {"decoding": "asrd"}}
    written, _ = harness("sort", json.dumps(model), "--model", "vllm")
    assert written["results"]["sort"]["exact_match,none"] > 0.9


def test_the_harness_drives_the_server(api, harness):
    before = api.server.metric("vllm:dllm_tokens_total", alias="careful")
    model = f"model=careful,base_url={api.server.url}/v1/chat/completions,num_concurrent=4"
    flags = "--model", "local-chat-completions", "--apply_chat_template", "--batch_size", "1"
    written, _ = harness("sort", model, *flags)
    assert written["results"]["sort"]["exact_match,none"] > 0.9
    assert api.server.metric("vllm:dllm_tokens_total", alias="careful") - before > 300
