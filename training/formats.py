"""The tokenizer, configs and files of the bundled checkpoints."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from vllm_dllm.checkpoints.tasks import Problem
from vllm_dllm.reference.model import DenseModel

# End of text, end of turn and mask, spelled as each published family spells them.
SPECIAL_TOKENS = {
    "llada": ("<|endoftext|>", "<|eot_id|>", "<|mdm_mask|>"),
    "sdar": ("<|endoftext|>", "<|im_end|>", "<|MASK|>"),
}
HIDDEN, MLP, LAYERS, HEADS, VOCAB, CONTEXT = 128, 256, 5, 2, 480, 1024


def build_tokenizer(family: str, problems: list[Problem]) -> Tokenizer:
    """One token for each word of the tasks, and bytes for any other text."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = {
        word
        for problem in problems
        for text in (problem.prompt, problem.answer)
        for word, _ in splitter.pre_tokenize_str(text)
    }
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: i for i, token in enumerate(alphabet + sorted(words - set(alphabet)))}
    tokenizer = Tokenizer(models.BPE(vocab, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS[family]))
    assert tokenizer.get_vocab_size() < VOCAB, tokenizer.get_vocab_size()
    return tokenizer


def build_config(family: str, tokenizer: Tokenizer) -> dict[str, Any]:
    end_of_text, _, mask = map(tokenizer.token_to_id, SPECIAL_TOKENS[family])
    shared = {
        "model_type": family,
        "vocab_size": VOCAB,
        "rope_theta": 2000.0,
        "eos_token_id": end_of_text,
        "pad_token_id": end_of_text,
        "mask_token_id": mask,
        "torch_dtype": "bfloat16",
    }
    if family == "llada":
        return shared | {
            "architectures": ["LLaDAModelLM"],
            "activation_type": "silu",
            "block_type": "llama",
            "d_model": HIDDEN,
            "embedding_size": VOCAB,
            "include_bias": False,
            "include_qkv_bias": False,
            "layer_norm_type": "rms",
            "max_sequence_length": CONTEXT,
            "mlp_hidden_size": MLP,
            "n_heads": HEADS,
            "n_kv_heads": HEADS,
            "n_layers": LAYERS,
            "rms_norm_eps": 1e-5,
            "rope": True,
            "weight_tying": False,
        }
    return shared | {
        "architectures": ["SDARForCausalLM"],
        "attention_bias": False,
        "block_size": 16,
        "head_dim": HIDDEN // HEADS,
        "hidden_act": "silu",
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "max_position_embeddings": CONTEXT,
        "num_attention_heads": HEADS,
        "num_hidden_layers": LAYERS,
        "num_key_value_heads": HEADS,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }


def save_checkpoint(model: DenseModel, tokenizer: Tokenizer, folder: Path) -> None:
    end_of_text, end_of_turn, mask = SPECIAL_TOKENS[model.config["model_type"]]
    # A lone user message renders as its own text, so chat and completions agree.
    template = (
        "{% for tool in tools or [] %}"
        "{{ tool['function']['name'] if 'function' in tool else tool['name'] }} {% endfor %}"
        "{% for message in messages %}{{ (message['content'] or '') | trim }}"
        "{% for call in message['tool_calls'] or [] %}{{ call['function'] | tojson }}{% endfor %}"
        "{% if message['role'] != 'user' %}" + end_of_turn + "{% endif %}{% endfor %}"
    )
    files = {
        "config.json": model.config,
        "generation_config.json": {"eos_token_id": model.config["eos_token_id"]},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": end_of_text,
            "pad_token": end_of_text,
            "mask_token": mask,
            "model_max_length": CONTEXT,
            "chat_template": template,
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
    tokenizer.save(str(folder / "tokenizer.json"))
    weights = {name: w.to(torch.bfloat16) for name, w in model.published_weights().items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
