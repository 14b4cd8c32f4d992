"""The published formats, written down apart from the code under test, and small copies of them."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

PUBLISHED = {
    file.stem: json.loads(file.read_bytes())
    for file in sorted((Path(__file__).parent / "published").glob("*.json"))
}
LLADA, SDAR, DREAM, FAST = "LLaDA-1.5", "SDAR-4B-Chat", "Dream-v0-Instruct-7B", "Fast_dLLM_v2_7B"
LLADA_MOE, SDAR_MOE, LLADA2 = "LLaDA-MoE-7B-A1B-Base", "SDAR-30B-A3B-Chat", "LLaDA2.1-mini"
TIED = "Fast_dLLM_v2_1.5B"

END_OF_TEXT, END_OF_TURN, MASK, VOCAB = 256, 257, 258, 288
_SPELLINGS = {
    "LLaDAModelLM": ("<|eot_id|>", "<|mdm_mask|>"),
    "LLaDAMoEModel": ("<|role_end|>", "<|mask|>"),
    "LLaDA2MoeModelLM": ("<|role_end|>", "<|mask|>"),
    "DreamModel": ("<|im_end|>", "<|mask|>"),
    "SDARForCausalLM": ("<|im_end|>", "<|MASK|>"),
    "SDARMoeForCausalLM": ("<|im_end|>", "<|MASK|>"),
    "Fast_dLLM_QwenForCausalLM": ("<|im_end|>", "|<MASK>|"),
}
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


def weight_shapes(config):
    if "d_model" in config:
        return _llada_shapes(config)
    hidden, kind = config["hidden_size"], config["architectures"][0]
    size = config.get("head_dim", hidden // config["num_attention_heads"])
    q, k = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    ling = kind == "LLaDA2MoeModelLM"
    table = "word_embeddings" if ling else "embed_tokens"
    shapes = {
        f"model.{table}.weight": (config["vocab_size"], hidden),
        "model.norm.weight": (hidden,),
    }
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)

    def mlp(prefix, width):
        up = {f"{prefix}.{part}_proj.weight": (width, hidden) for part in ("gate", "up")}
        return up | {f"{prefix}.down_proj.weight": (hidden, width)}

    for n in range(config["num_hidden_layers"]):
        layer = {f"{norm}_layernorm.weight": (hidden,) for norm in ("input", "post_attention")}
        if ling:
            layer["attention.query_key_value.weight"] = (q + 2 * k, hidden)
            layer["attention.dense.weight"] = (hidden, q)
            layer |= {f"attention.{x}_layernorm.weight": (size,) for x in ("query", "key")}
        else:
            rows = {"q": q, "k": k, "v": k}
            layer |= {f"self_attn.{x}_proj.weight": (rows[x], hidden) for x in rows}
            layer["self_attn.o_proj.weight"] = (hidden, q)
            if kind in ("DreamModel", "Fast_dLLM_QwenForCausalLM"):
                layer |= {f"self_attn.{x}_proj.bias": (rows[x],) for x in rows}
            else:
                layer |= {f"self_attn.{x}_norm.weight": (size,) for x in "qk"}
        if "num_experts" not in config or n < config.get("first_k_dense_replace", 0):
            layer |= mlp("mlp", config["intermediate_size"])
        else:
            width = config.get("moe_intermediate_size") or config["expert_intermediate_size"]
            layer["mlp.gate.weight"] = (config["num_experts"], hidden)
            for expert in range(config["num_experts"]):
                layer |= mlp(f"mlp.experts.{expert}", width)
            if ling:
                layer["mlp.gate.expert_bias"] = (config["num_experts"],)
                layer |= mlp("mlp.shared_experts", width * config["num_shared_experts"])
        shapes |= {f"model.layers.{n}.{name}": shape for name, shape in layer.items()}
    return shapes


def _llada_shapes(config):
    hidden, width = config["d_model"], config["mlp_hidden_size"]
    k = hidden // config["n_heads"] * config["n_kv_heads"]
    layer = {
        **dict.fromkeys(["attn_norm", "ff_norm"], (hidden,)),
        **dict.fromkeys(["q_proj", "attn_out"], (hidden, hidden)),
        **dict.fromkeys(["k_proj", "v_proj"], (k, hidden)),
        **dict.fromkeys(["ff_proj", "up_proj"], (width, hidden)),
        "ff_out": (hidden, width),
    }
    shapes = dict.fromkeys(["wte", "ff_out"], (config["embedding_size"], hidden))
    shapes["ln_f"] = (hidden,)
    for n in range(config["n_layers"]):
        shapes |= {f"blocks.{n}.{name}": shape for name, shape in layer.items()}
    return {f"model.transformer.{name}.weight": shape for name, shape in shapes.items()}


def random_weights(config):
    """Sharp attention and a wide head spread the confidences, so that every rule gets work.

    published/first_pass/logprobs.json was computed from these weights and the sizes in `_SMALL`.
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


def write_tokenizer(architecture, folder):
    """Bytes, in the files and under the class name that the family ships."""
    end_of_turn, mask = _SPELLINGS[architecture]
    special = ["<|endoftext|>", end_of_turn, mask]
    vocab = {token: i for i, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": special[0],
        "chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        + end_of_turn
        + "{% endfor %}",
    }
    if end_of_turn == "<|im_end|>":
        name = "DreamTokenizer" if architecture == "DreamModel" else "Qwen2Tokenizer"
        added = {256 + i: {"content": t, "special": True} for i, t in enumerate(special)}
        config |= {"tokenizer_class": name, "added_tokens_decoder": added}
        if architecture in ("DreamModel", "SDARForCausalLM"):
            config["auto_map"] = {"AutoTokenizer": [f"tokenization_absent.{name}", None]}
        (folder / "vocab.json").write_text(json.dumps(vocab))
        (folder / "merges.txt").write_text("#version: 0.2\n")
    else:
        tokenizer = Tokenizer(models.BPE(vocab, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(special)
        tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_small_copy(name, folder):
    """Its config still points to remote code, which the folder does not have."""
    config = {k: v and _SMALL.get(k, v) for k, v in PUBLISHED[name]["config"].items()}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_weights(random_weights(config), folder)
    write_tokenizer(config["architectures"][0], folder)
    return folder
