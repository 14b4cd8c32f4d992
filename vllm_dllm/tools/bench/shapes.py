"""Checkpoints of a real model's shape, with random weights: Qwen2.5-0.5B's sizes."""

import itertools
import json
import string
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from vllm_dllm.reference.model import DenseModel

HIDDEN, MLP, HEADS, KV_HEADS, VOCAB, CONTEXT = 896, 4864, 14, 2, 151936, 4096
END, MASK = VOCAB - 2, VOCAB - 1


def shape_config(family: str, layers: int) -> dict[str, Any]:
    shared = {
        "model_type": family,
        "vocab_size": VOCAB,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
        "mask_token_id": MASK,
        "torch_dtype": "bfloat16",
    }
    if family == "llada":
        names = "d_model mlp_hidden_size n_heads n_kv_heads n_layers max_sequence_length"
        own = {"architectures": ["LLaDAModelLM"], "embedding_size": VOCAB, "weight_tying": False}
    else:
        names = (
            "hidden_size intermediate_size num_attention_heads num_key_value_heads "
            "num_hidden_layers max_position_embeddings"
        )
        own = {"architectures": ["SDARForCausalLM"], "head_dim": HIDDEN // HEADS, "block_size": 4}
    sizes = HIDDEN, MLP, HEADS, KV_HEADS, layers, CONTEXT
    return shared | own | dict(zip(names.split(), sizes, strict=True))


def vocabulary(size: int) -> list[str]:
    """Bytes, then made-up words, then the end token and the mask."""
    words = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    special = ["<|endoftext|>", "<|MASK|>"]
    return [*alphabet, *itertools.islice(words, size - len(alphabet) - len(special)), *special]


def write_without_weights(config: dict[str, Any], folder: Path) -> Path:
    folder.mkdir()
    tokens = vocabulary(config.get("text_config", config)["vocab_size"])
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": tokens[-2]}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_real_shape(family: str, layers: int, folder: Path) -> Path:
    config = shape_config(family, layers)
    write_without_weights(config, folder)
    with torch.device("meta"):
        shapes = DenseModel(config).published_weights()
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: torch.empty(like.shape, dtype=torch.bfloat16).normal_(
            mean=float(like.ndim == 1), std=0.02, generator=generator
        )
        for name, like in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
