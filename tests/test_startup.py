"""What is settled, or refused, before an engine starts."""

import json
import shutil

import pytest
from vllm import EngineArgs
from vllm.config import ECTransferConfig, KVTransferConfig
from vllm.platforms import current_platform

from tests.copies import DREAM, LLADA, LLADA2, LLADA_MOE, SDAR
from vllm_dllm.checkpoints import NAMES, checkpoint_path
from vllm_dllm.config import engine
from vllm_dllm.config.engine import decoding_defaults


def config_of(model, **args):
    model = checkpoint_path(model) if model in NAMES else model
    return EngineArgs(model=str(model), **args).create_engine_config()


def test_decoding_options_are_not_in_the_key_of_the_compile_cache():
    def factors(**additional):
        return config_of("tiny-llada", additional_config=additional).compile_factors()

    keys = {"decoding": "asrd", "window": 3, "aliases": {"quick": {"max_rows": 3000}}}
    assert factors() == factors(decoding=keys)
    assert factors(other=1) == factors(other=1, decoding=keys) != factors()


def test_the_callers_additional_config_can_start_a_second_engine():
    additional = {"decoding": {"decoding": "asrd"}}
    for _ in range(2):
        config = config_of("tiny-llada", additional_config=additional)
        assert decoding_defaults(config).resolve({})["decoding"] == "asrd"


def test_an_unset_budget_holds_the_context_of_a_bidirectional_model(small_copy):
    def budget(name, **args):
        config = config_of(small_copy(name), max_model_len=10_000, **args)
        return config.scheduler_config.max_num_batched_tokens

    longer = {"hf_overrides": {"max_position_embeddings": 10_000, "max_sequence_length": 10_000}}
    assert budget(LLADA, **longer) == 10_000 > budget(SDAR, **longer)
    assert budget(LLADA, max_num_batched_tokens=512, **longer) == 512


@pytest.mark.skipif(not current_platform.is_cpu(), reason="the CPU platform is not in use")
def test_only_a_toy_starts_on_the_cpu_without_a_warning(small_copy, monkeypatch):
    warnings = []
    monkeypatch.setattr(engine.logger, "warning", lambda text, *a: warnings.append(text % a))
    config_of("tiny-sdar")
    assert warnings == []
    config_of(small_copy(SDAR))
    assert "RUNS ON THE CPU" in warnings[0] and "nvidia-smi" in warnings[0]


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ({"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative"),
        ({"prefill_context_parallel_size": 2}, "context parallelism"),
        ({"enable_dbo": True}, "dual-batch overlap"),
        ({"enable_batch_sharded_sampling": True}, "batch-sharded sampling"),
        ({"kv_transfer_config": KVTransferConfig()}, "KV transfer"),
        ({"kv_offloading_size": 1}, "KV transfer"),
        ({"ec_transfer_config": ECTransferConfig()}, "encoder transfer"),
        ({"logprobs_mode": "processed_logprobs"}, "logprobs mode"),
        ({"diffusion_config": {"canvas_length": 16}}, "use --decoding-config"),
        ({"logits_processors": ["mine:Processor"]}, "logits processors"),
        ({"masked_token_ids": [5]}, "masked token ids"),
        ({"watermark_config": {"key": 1}}, "watermarking"),
        ({"skip_tokenizer_init": True}, "--skip-tokenizer-init"),
        ({"scheduler_cls": "mine.Scheduler", "worker_cls": "mine.Worker"}, "scheduler.*worker"),
        ({"block_size": 24}, "multiple of the model's block length"),
        ({"hf_overrides": {"mask_token_id": 480}}, "No usable mask token"),
        ({"hf_overrides": {"block_size": 0}}, "block_length must be an integer"),
        ({"additional_config": {"decoding": "asrd"}}, "must be like"),
        ({"additional_config": {"decoding": {"aliases": ["a"]}}}, "aliases must be an object"),
        ({"additional_config": {"decoding": {"aliases": {"a": {"probe": 1}}}}}, "Alias 'a': Unk"),
    ],
)
def test_a_setting_that_cannot_work_stops_the_start(args, complaint):
    with pytest.raises(ValueError, match=complaint):
        config_of("tiny-sdar", **args)


@pytest.mark.skipif(not current_platform.is_cpu(), reason="the CPU platform is not in use")
def test_a_platform_without_a_worker_stops_the_start(monkeypatch):
    monkeypatch.setattr(type(current_platform), "diffusion_worker_cls", None)
    with pytest.raises(ValueError, match="cannot run diffusion models on"):
        config_of("tiny-sdar")


@pytest.mark.parametrize(
    ("name", "file", "cut"),
    [
        (LLADA, "model-00002-of-00002.safetensors", True),
        (LLADA, "model-00002-of-00002.safetensors", False),
        (LLADA, "model.safetensors.index.json", True),
        (LLADA, "config.json", True),
        (LLADA, "tokenizer.json", True),
        (LLADA, "tokenizer.json", False),
        (SDAR, "tokenizer_config.json", False),
        (SDAR, "merges.txt", False),
    ],
)
def test_a_cut_or_missing_file_is_named(small_copy, tmp_path, name, file, cut):
    damaged = shutil.copytree(small_copy(name), tmp_path / name) / file
    if cut:
        damaged.write_bytes(damaged.read_bytes()[:-20])
    else:
        damaged.unlink()
    with pytest.raises((ValueError, OSError), match=file):
        config_of(damaged.parent)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        (LLADA, "d_model"),
        (LLADA, "weight_tying"),
        (LLADA_MOE, "expert_intermediate_size"),
        (LLADA2, "num_hidden_layers"),
        (DREAM, "hidden_size"),
        (SDAR, "vocab_size"),
    ],
)
def test_a_key_that_the_config_lacks_is_named(small_copy, tmp_path, name, key):
    file = shutil.copytree(small_copy(name), tmp_path / name) / "config.json"
    config = json.loads(file.read_bytes())
    del config[key]
    file.write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"config.json lacks {key}"):
        config_of(file.parent)
