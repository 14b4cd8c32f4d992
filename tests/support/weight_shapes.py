"""Each family's weights, written down apart from the code under test."""

_LLAMAS = ("ILLaDAForCausalLM", "NemotronLabsDiffusionModel", "StableDiffcoderForCausalLM")


def weight_shapes(config):
    if "d_model" in config:
        return _llada_shapes(config)
    hidden, kind = config["hidden_size"], config["architectures"][0]
    size = config.get("head_dim", hidden // config["num_attention_heads"])
    q, k = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    ling = kind == "LLaDA2MoeModelLM"
    table = "word_embeddings" if ling else "embed_tokens"
    nemotron = kind == "NemotronLabsDiffusionModel"
    body, head = ("encoder", "diffusion_head") if nemotron else ("model", "lm_head")
    shapes = {
        f"{body}.{table}.weight": (config["vocab_size"], hidden),
        f"{body}.norm.weight": (hidden,),
    }
    # iLLaDA stores its head although it is tied.
    if not config["tie_word_embeddings"] or kind == "ILLaDAForCausalLM":
        shapes[f"{head}.weight"] = (config["vocab_size"], hidden)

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
            elif kind not in _LLAMAS:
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
        shapes |= {f"{body}.layers.{n}.{name}": shape for name, shape in layer.items()}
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
