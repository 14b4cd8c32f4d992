"""What is settled, or refused, before an engine starts."""

import json
import shutil

import pytest
import torch
from vllm import EngineArgs
from vllm.config import AuxOutputConfig, ECTransferConfig, KVTransferConfig
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIModelRegistry
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.support.copies import DREAM, LLADA, LLADA2, LLADA_MOE, SDAR
from tests.support.engines import Case
from tests.support.processes import run_in_new_process
from tests.support.recorded import recorded_engine_on
from vllm_dllm.checkpoints import NAMES, checkpoint_path
from vllm_dllm.decoding.defaults import decoding_defaults
from vllm_dllm.frontend.startup import config_hook as engine
from vllm_dllm.model_executor import startup
from vllm_dllm.model_executor.attention.backend import WindowAttentionImpl
from vllm_dllm.policies import registry
from vllm_dllm.policies.fixed import Fixed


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
def test_weights_that_a_cpu_cannot_run_are_refused_before_they_load(small_copy, tmp_path):
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
    for name in (LLADA, LLADA2):
        file = shutil.copytree(small_copy(name), tmp_path / name) / "config.json"
        file.write_text(json.dumps(json.loads(file.read_bytes()) | {"quantization_config": gptq}))
        with pytest.raises(ValueError, match=r"A CPU cannot run .* quantised with \w*gptq"):
            config_of(file.parent, dtype="float16")
        with pytest.raises(ValueError, match=r"A CPU cannot run .* quantised with fp8"):
            config_of(small_copy(name), quantization="fp8")


def test_the_log_points_from_the_exact_default_to_the_fast_preset(monkeypatch):
    lines = []
    monkeypatch.setattr(engine.logger, "info", lambda text, *a: lines.append(text % a))
    for keys, points in (({}, True), ({"cache": "dual"}, False)):
        lines.clear()
        config_of("tiny-llada", additional_config={"decoding": keys})
        assert any("--decoding-config fast" in line for line in lines) == points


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
        ({"enable_prefill_hold": True}, "--enable-prefill-hold"),
        ({"model_share_config": {"export": True}}, "model sharing"),
        ({"load_format": "model_share"}, "model sharing"),
        ({"aux_output_config": AuxOutputConfig(enable_return_routed_experts=True)}, "routed exp"),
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


@pytest.mark.parametrize(
    ("model", "keys", "complaint"),
    [
        ("tiny-sdar", {"decoding": "best"}, "Unknown decoding 'best'. Valid policies: fixed"),
        ("tiny-sdar", {"treshold": 0.5}, "Unknown option 'treshold'"),
        ("tiny-sdar", {"max_steps": 0}, "max_steps must be an integer"),
        ("tiny-sdar", {"sub_block": 7}, "sub_block must divide block_length"),
        ("tiny-sdar", {"cache": "dual"}, "cache applies to bidirectional models only"),
        ("tiny-llada", {"decoding": "s2d2"}, "block-causal"),
        ("tiny-sdar", {"version": 2}, "the preset has version 2"),
        ("tiny-sdar", {"aliases": {" ": {}}}, "its name must be printable text"),
    ],
)
def test_a_decoding_key_that_cannot_work_stops_the_start(model, keys, complaint):
    """test_options.py has the other faults of keys, aliases and presets."""
    with pytest.raises(ValueError, match=complaint):
        config_of(model, additional_config={"decoding": keys})


def test_the_flags_refuse_decoding_keys_that_are_no_object(capsys):
    load_general_plugins()
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    with pytest.raises(SystemExit):
        parser.parse_args(["--decoding-config", '["asrd"]'])
    assert "must be a JSON object" in capsys.readouterr().err
    args = parser.parse_args(["--decoding", "asrd", "--additional-config", '{"decoding": "dico"}'])
    with pytest.raises(ValueError, match="must be like"):
        EngineArgs.from_cli_args(args)


def test_an_alias_cannot_take_the_served_name():
    config = config_of("tiny-sdar", additional_config={"decoding": {"aliases": {"quick": {}}}})
    with pytest.raises(ValueError, match="Alias 'quick': the model is served under that name"):
        OpenAIModelRegistry(config.model_config, [BaseModelPath("quick", "tiny-sdar")])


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


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [(LLADA, "alibi", True), (LLADA_MOE, "clip_qkv", 8), (LLADA2, "use_sliding_window", True)],
)
def test_a_switch_that_the_backbone_lacks_is_named(small_copy, tmp_path, name, key, value):
    file = shutil.copytree(small_copy(name), tmp_path / name) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {key: value}))
    with pytest.raises(ValueError, match=f"config.json has {key}={value}; only"):
        config_of(file.parent)


def test_a_cut_generation_config_is_named(tmp_path):
    folder = shutil.copytree(checkpoint_path("tiny-sdar"), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [')
    with pytest.raises(ValueError, match=r"generation_config\.json is cut short"):
        config_of(folder)


@pytest.mark.parametrize(
    ("feature", "named"),
    [
        ({"alibi_slopes": [0.5]}, "ALiBi"),
        ({"sliding_window": 16}, "a sliding window"),
        ({"kv_cache_dtype": "fp8"}, "a quantised KV cache"),
        ({"logits_soft_cap": 30.0}, "a soft cap"),
        ({"attn_type": "encoder"}, "an encoder"),
        ({"kv_sharing_target_layer_name": "layers.0"}, "a shared KV cache"),
        ({"sinks": [0.0]}, "sinks"),
    ],
)
def test_attention_names_the_feature_that_it_lacks(feature, named):
    with pytest.raises(ValueError, match=f"attention does not support {named}\\.$"):
        WindowAttentionImpl(num_heads=1, head_size=16, scale=0.25, **feature)


@pytest.mark.skipif(not current_platform.is_cpu(), reason="the CPU platform is not in use")
def test_the_cpu_platform_refuses_a_second_kind_of_kv_cache():
    from vllm_dllm.cpu.bookkeeping import apply_write

    with pytest.raises(NotImplementedError, match="one kind of KV cache"):
        apply_write(*[None] * 6, MULTI_GROUP=True)


class Sound(Fixed):
    pass


class ReadsTheHost(Fixed):
    def step(self, block, prediction, options):
        if block.masked.sum().item() >= 0:
            super().step(block, prediction, options)


class Raises(Fixed):
    def step(self, block, prediction, options):
        raise ZeroDivisionError


class Unseeded(Fixed):
    def step(self, block, prediction, options):
        block.commit(block.masked, prediction.candidate + 0 * torch.randint_like(block.tokens, 2))


@pytest.fixture
def outside_policies(tmp_path, monkeypatch):
    """Installs the four above, and one whose class is missing, as a package would."""
    classes = {"sound": "Sound", "reads": "ReadsTheHost", "raises": "Raises", "absent": "Absent"}
    classes["unseeded"] = "Unseeded"
    lines = [f"{name} = {__name__}:{policy}" for name, policy in classes.items()]
    (metadata := tmp_path / "outside-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: outside\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("\n".join(["[vllm_dllm.policies]", *lines]))
    monkeypatch.syspath_prepend(tmp_path)
    registry._installed.cache_clear()
    yield list(classes)
    registry._installed.cache_clear()


def test_an_outside_policy_is_checked_for_host_reads_when_it_loads(outside_policies, monkeypatch):
    logged = []
    for level in ("warning", "exception"):
        monkeypatch.setattr(startup.logger, level, lambda text, *a: logged.append(text % a))
    keys = {"policies": outside_policies, "application_keys": ["trace_id"]}
    limits = {"max_num_seqs": 2, "max_model_len": 64}
    with recorded_engine_on(checkpoint_path("tiny-sdar"), keys, 64, **limits) as engine:
        assert logged == [
            "The policy absent cannot be loaded.",
            "The policy reads reads a tensor's value into Python, with item, so it runs outside "
            "CUDA graphs.",
            "The policy raises failed on an empty batch, and is not prepared.",
            "The policy unseeded failed on an empty batch, and is not prepared.",
        ]
        with pytest.raises(ValueError, match="The policy absent cannot be loaded: AttributeError"):
            engine.tokens([Case([5], 8, {"decoding": "absent"})])
        with pytest.raises(ValueError, match="raises failed when the engine started: ZeroDivision"):
            engine.tokens([Case([5], 8, {"decoding": "raises"})])
        with pytest.raises(ValueError, match=r"randint_like.* Draw with block\.uniform"):
            engine.tokens([Case([5], 8, {"decoding": "unseeded"})])
        tokens = [
            engine.tokens([Case([5, 6, 7], 8, {"decoding": name}, {"ignore_eos": True})])[0]
            for name in ("sound", "reads")
        ]
        totals = engine.scheduler.decoding_stats.totals
    assert tokens[0] == tokens[1] and len(tokens[0]) == 8
    assert totals["sound"]["uncaptured_passes"] == 0 < totals["reads"]["uncaptured_passes"]


def test_no_request_waits_for_the_compiler_of_the_hosts_loops(small_copy):
    """In a new process, since this one has compiled them all already."""
    script = f"""
import sys
from tests.support.engines import Case, engine_on
from tests.support.grammars import constrained

def loaded():
    ours = [module for name, module in sys.modules.items() if name.startswith("vllm_dllm.")]
    members = [each for module in ours for each in vars(module).values()]
    every = [each for each in members if type(each).__name__ == "CPUDispatcher"]
    return {{(each.py_func.__name__, str(each.signatures)) for each in every}}

with engine_on({str(small_copy(SDAR))!r}) as engine:
    before, cases = loaded(), engine.random_cases(10, seed=0)
    for case in cases[::2]:
        case.sampling |= {{"logprobs": 1, "prompt_logprobs": 1, "presence_penalty": 1.0}}
    exact = {{"decoding": "s2d2", "prediction": "abc"}}
    engine.run([*cases, Case([3], 9, exact, constrained({{"regex": "[a-z]+"}}))])
    assert len(before) > 20 and loaded() == before, loaded() - before
"""
    run_in_new_process(script, VLLM_ENABLE_V1_MULTIPROCESSING="0")
