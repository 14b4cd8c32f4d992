"""Which family a checkpoint is taken for, and which ones are refused."""

import json
import logging
import shutil

import pytest
from vllm import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.support import copies
from tests.support.copies import DREAM, DREAM_REASONER, LLADA2, MDLM, NEMOTRON, SDAR
from vllm_dllm.decoding.defaults import decoding_defaults
from vllm_dllm.frontend.startup import config_hook
from vllm_dllm.model_executor.formats.identify import identify

SDARS, DREAMS, HUBS = "SDARForCausalLM", "DreamModel", "A2DQwen3LMHeadModel"


def config_of(folder, decoding=None, **args):
    additional = {} if decoding is None else {"decoding": decoding}
    return EngineArgs(str(folder), additional_config=additional, **args).create_engine_config()


@pytest.fixture
def edited(small_copy, tmp_path):
    def copy_of(name, folder="renamed", **changes):
        path = shutil.copytree(small_copy(name), tmp_path / folder)
        config = json.loads((path / "config.json").read_bytes())
        (path / "config.json").write_text(json.dumps(config | changes))
        return path

    return copy_of


@pytest.mark.parametrize(
    ("architecture", "name", "family", "block"),
    [
        (SDARS, "renamed", "SDAR", 4),
        (SDARS, "JetLM/SDAR-8B-Chat-b32", "SDAR", 32),
        (SDARS, "me/SDAR-8B-Chat-b32-sft", "SDAR", 32),
        (SDARS, "me/sdar_4b_b16_v2/checkpoint-500", "SDAR", 16),
        (SDARS, "me/LightningRL-8B-b16-GSM8K", "SDAR", 16),
        (SDARS, "me/LightningRL-8B-b16-GSM8K/checkpoint-500", "SDAR", 16),
        (SDARS, "/runs/lr1e-5-b64/mine", "SDAR", 4),
        (SDARS, "me/SDAR-4B-bf16", "SDAR", 4),
        (SDARS, "me/SDAR-4B-b200x8", "SDAR", 4),
        (SDARS, "hub/models--JetLM--SDAR-8B-Chat-b16/snapshots/0123", "SDAR", 16),
        (SDARS, "/runs/I-DLM-8B/checkpoint-500", "I-DLM", 4),
        (SDARS, "/runs/I-DLM/SDAR-8B-Chat", "SDAR", 4),
        (SDARS, "/runs/multi-dlm/final", "SDAR", 4),
        (SDARS, "Gen-Verse/TraDo-8B-Thinking", "TraDo", 4),
        (DREAMS, "Dream-org/Dream-Coder-v0-Base-7B", "Dream-Coder", 32),
        (DREAMS, "apple/DiffuCoder-7B-cpGRPO", "DiffuCoder", 32),
        (HUBS, "dllm-hub/Qwen3-0.6B-diffusion-mdlm-v0.1", "dllm-hub MDLM", 32),
        (HUBS, "dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1", "dllm-hub BD3LM", 32),
    ],
)
def test_a_name_gives_what_the_files_leave_out(architecture, name, family, block):
    found = identify(architecture, {}, (), name).family
    assert (found.name, found.block_length) == (family, block)


def test_the_user_then_the_config_then_the_tokenizer_come_before_the_name():
    def found(architecture, config, vocab, name, said=None):
        family, evidence = identify(architecture, config, vocab, name, said)
        return family.name, evidence

    causal = {"use_regular_causal": True, "block_size": 1}
    assert found(SDARS, causal, (), "SDAR") == ("I-DLM", "use_regular_causal=True in its config")
    assert found(SDARS, {"use_regular_causal": False}, (), "I-DLM")[0] == "SDAR"
    assert found(SDARS, {}, (), "SDAR-8B", " I-DLM") == ("I-DLM", "the key family")
    assert found(DREAMS, {}, {"<|dlm_pad|>"}, "Dream-v0")[0] == "DiffuCoder"
    assert identify(SDARS, {"block_size": 8}, (), "SDAR-b32").family.block_length == 8
    assert identify(SDARS, causal, (), "I-DLM-b32").family.block_length == 4


def test_the_key_family_settles_a_renamed_folder_and_the_log_gives_the_evidence(edited, caplog):
    folder = edited(MDLM)
    with pytest.raises(ValueError, match=r"Give the key family.* mdlm, bd3lm"):
        config_of(folder)
    with pytest.raises(ValueError, match=r"family must be one of mdlm, bd3lm .* not 'dream'"):
        config_of(folder, {"family": "dream"})
    logger = logging.getLogger("vllm.dllm")
    logger.addHandler(caplog.handler)
    try:
        config = config_of(folder, {"family": "bd3lm"})
    finally:
        logger.removeHandler(caplog.handler)
    assert "family dllm-hub BD3LM (by the key family" in caplog.text
    assert not decoding_defaults(config).model.bidirectional


def test_a_family_given_by_key_brings_its_sampling(edited):
    config = config_of(edited(SDAR), {"family": "i-dlm"})
    assert decoding_defaults(config).resolve({})["decoding"] == "s2d2"
    assert config.model_config.get_diff_sampling_param()["top_k"] == 50


@pytest.mark.parametrize(
    ("name", "folder", "changes", "complaint"),
    [
        (LLADA2, "renamed", {"expert_capacity": 48}, "is LLaDA2.2, by expert_capacity"),
        (LLADA2, "LLaDA2.2-flash", {}, "is LLaDA2.2, by the name"),
        (DREAM, "DreamOn-v0-7B", {}, "is DreamOn, by the name"),
        (SDAR, "renamed", {"model_type": "wedlm"}, "is WeDLM"),
        (DREAM, "renamed", {"architectures": ["DreamLMHeadModel"]}, "DreamLMHeadModel"),
        (SDAR, "renamed", {"architectures": ["SDARLMHeadModel"]}, "SDARLMHeadModel"),
        (SDAR, "renamed", {"use_regular_causal": True, "noise_strategy": "random"}, "noise_strat"),
        (SDAR, "renamed", {"noisy_block_bidirectional": True}, "noisy_block_bidirectional"),
        (SDAR, "renamed", {"use_relay": True}, "use_relay"),
        (SDAR, "renamed", {"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        (copies.ILLADA, "renamed", {"layer_norm_eps": 1e-5}, "layer_norm_eps"),
        (copies.RND1, "renamed", {"norm_topk_prob": False}, "norm_topk_prob"),
        (NEMOTRON, "renamed", {"dlm_paradigm": "autoregressive"}, "dlm_paradigm"),
        (DREAM, "renamed", {"use_sliding_window": True}, "use_sliding_window"),
    ],
)
def test_a_variant_that_we_cannot_decode_is_refused(edited, name, folder, changes, complaint):
    with pytest.raises(ValueError, match=complaint):
        config_of(edited(name, folder, **changes), {})


def test_dreamon_is_known_by_its_tokenizer(tmp_path):
    folder = copies.write_small_copy(DREAM, tmp_path / "renamed", ["<|expand|>"])
    with pytest.raises(ValueError, match=r"is DreamOn, by the token <\|expand\|>"):
        config_of(folder)


def test_dreamreasoner_is_known_by_its_architecture(edited):
    defaults = decoding_defaults(config_of(edited(DREAM_REASONER, block_size=32)))
    assert not (defaults.model.bidirectional or defaults.model.shifted)
    assert defaults.resolve({})["block_length"] == 32


def test_one_of_our_model_types_can_still_be_served_as_a_causal_model(small_copy):
    causal = {"architectures": ["Qwen3ForCausalLM"]}
    assert decoding_defaults(config_of(small_copy(SDAR), hf_overrides=causal)) is None
    with pytest.raises(ValueError, match="its architecture is Qwen3ForCausalLM"):
        config_of(small_copy(SDAR), {"family": "sdar"}, hf_overrides=causal)


@pytest.mark.parametrize("name", [copies.LLADA, copies.LLADA_MOE, LLADA2, DREAM, SDAR])
def test_an_override_acts_as_the_same_edit_of_the_file(small_copy, edited, name):
    length = "max_sequence_length" if name == copies.LLADA else "max_position_embeddings"
    changes = {"rope_theta": 1234.0, length: 2048}
    for config in (
        config_of(edited(name, **changes)),
        config_of(small_copy(name), None, hf_overrides=changes),
    ):
        assert config.model_config.hf_config.rope_parameters["rope_theta"] == 1234
        assert config.model_config.max_model_len == 2048


def test_nemotron_stays_vllms_unless_decoding_is_asked_for(small_copy):
    folder = small_copy(NEMOTRON)
    theirs = EngineArgs(str(folder)).create_model_config()
    assert (theirs.architecture, theirs.is_diffusion) == ("NemotronLabsDiffusionModel", True)
    assert (theirs.hf_overrides, theirs.generation_config) == ({}, "auto")

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    configs = [config_of(folder, {}), config_of(folder, {}, hf_overrides=lambda config: config)]
    for flag in ("--decoding=s2d2", "--decoding-config={}"):
        args = parser.parse_args([f"--model={folder}", flag])
        configs.append(EngineArgs.from_cli_args(args).create_engine_config())
    for config in configs:
        assert decoding_defaults(config).model.pattern.is_causal_model
        assert config.diffusion_config is None


def test_the_cache_has_the_models_type(edited, monkeypatch):
    monkeypatch.setattr(config_hook, "_check_quantisation", lambda _: None)  # as on a GPU
    scales = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    folder = edited(SDAR, quantization_config=scales)
    for asked in ("auto", "bfloat16"):
        config = config_of(folder, dtype="bfloat16", kv_cache_dtype=asked)
        assert config.cache_config.cache_dtype == "auto"  # the model's own
    with pytest.raises(ValueError, match="--kv-cache-dtype fp8"):
        config_of(folder, kv_cache_dtype="fp8")
