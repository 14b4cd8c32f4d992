"""The published configs, and small copies of their models with random weights."""

import json

import torch
from safetensors.torch import save_file

from tests.support import ROOT
from tests.support.small_tokenizers import (
    END_OF_TEXT,
    END_OF_TURN,
    MASK,
    SPELLINGS,
    write_tokenizer,
)
from tests.support.weight_shapes import weight_shapes


def _read(folder):
    files = sorted((ROOT / "tests" / folder).glob("*.json"))
    return {file.stem: json.loads(file.read_bytes()) for file in files}


PUBLISHED = _read("published")
FIRST_PASS = json.loads((ROOT / "tests/published/first_pass/logprobs.json").read_bytes())
STAND_INS = _read("published/stand_ins")  # for families whose real config was not available
LLADA, SDAR, DREAM, FAST = "LLaDA-1.5", "SDAR-4B-Chat", "Dream-v0-Instruct-7B", "Fast_dLLM_v2_7B"
LLADA_MOE, SDAR_MOE, LLADA2 = "LLaDA-MoE-7B-A1B-Base", "SDAR-30B-A3B-Chat", "LLaDA2.1-mini"
TIED = "Fast_dLLM_v2_1.5B"
NEMOTRON, IDLM = "Nemotron-Labs-Diffusion-8B", "I-DLM-8B"
DIFFUCODER, STABLE_DIFFCODER = "DiffuCoder-7B-Base", "Stable-DiffCoder-8B-Instruct"
TRADO, DREAM_REASONER = "TraDo-8B-Instruct", "DreamReasoner-8B"
ILLADA, RND1 = "iLLaDA-8B-Instruct", "RND1-Base-0910"
MDLM, BD3LM = "Qwen3-0.6B-diffusion-mdlm-v0.1", "Qwen3-0.6B-diffusion-bd3lm-v0.1"

VOCAB = 288
_OWN_TOKENS = {DIFFUCODER: ["<|dlm_pad|>"]}
_SMALL = {
    **dict.fromkeys(["d_model", "hidden_size"], 128),
    **dict.fromkeys(["mlp_hidden_size", "intermediate_size", "dense_intermediate_size"], 128),
    **dict.fromkeys(["moe_intermediate_size", "expert_intermediate_size"], 64),
    **dict.fromkeys(["n_layers", "num_hidden_layers", "n_kv_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["n_heads", "num_attention_heads", "n_group"], 4),
    **dict.fromkeys(["vocab_size", "embedding_size"], VOCAB),
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], END_OF_TEXT),
    **dict.fromkeys(["max_sequence_length", "max_position_embeddings"], 512),
    "bd_size": 16,
    "head_dim": 64,
    "layer_types": ["full_attention"] * 2,
    "mask_token_id": MASK,
    "moe_layer_freq": [1, 1],
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "rotary_dim": 32,
    "sliding_window": 8,  # LLaDA2 states one that must not apply
    "topk_group": 2,
}


def random_weights(config):
    """Sharp attention and a wide head spread the confidences, so that every rule gets work.

    published/first_pass and published/samplers were computed from these weights and `small_config`.
    """
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, shape in weight_shapes(config).items():
        weight = torch.randn(shape, generator=generator)
        if len(shape) == 1:
            sharpens = any(norm in name for norm in ("q_norm", "query_layernorm"))
            weight = 0.2 * weight + (0 if "bias" in name else 2.5 if sharpens else 1)
        elif shape[0] == config["vocab_size"]:
            weight *= 0.6
        else:
            weight *= (2.5 if "q_proj" in name else 1) * shape[1] ** -0.5
        weights[name] = weight.bfloat16()
    if config.get("tie_word_embeddings") and "lm_head.weight" in weights:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    return weights


def write_weights(weights, folder):
    """In two shards, with an index."""
    names = sorted(weights)
    shard_of = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(names)}
    for shard in set(shard_of.values()):
        part = {name: weights[name] for name in names if shard_of[name] == shard}
        save_file(part, folder / shard, metadata={"format": "pt"})
    index = {"metadata": {}, "weight_map": shard_of}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def small_config(name):
    full = (PUBLISHED | STAND_INS)[name]["config"]
    config = {k: v and _SMALL.get(k, v) for k, v in full.items()}
    if "block_size" in config:
        config["block_size"] = min(config["block_size"], 8)
    if "rope_parameters" in config:
        # Queries are scaled past the original length, and YaRN stretches it to the whole context.
        config["rope_parameters"] = config["rope_parameters"] | {
            "original_max_position_embeddings": 16,
            "factor": config["max_position_embeddings"] / 16,
        }
    if SPELLINGS[config["architectures"][0]].eos_id == END_OF_TURN:
        config["eos_token_id"] = END_OF_TURN
    return config


def write_small_copy(name, folder, extra_tokens=()):
    """Its config still points to remote code, which the folder does not have."""
    config = small_config(name)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_weights(random_weights(config), folder)
    write_tokenizer(config["architectures"][0], folder, [*_OWN_TOKENS.get(name, ()), *extra_tokens])
    return folder


def write_causal_copy(folder):
    """An ordinary Qwen2, which is what Fast-dLLM v2 was made from."""
    file = write_small_copy(FAST, folder) / "config.json"
    config = json.loads(file.read_bytes())
    del config["auto_map"]
    config |= {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
    file.write_text(json.dumps(config))
    return folder
