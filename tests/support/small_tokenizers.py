"""Tokenizers of bytes, with each family's special tokens, files and class name."""

import json
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END_OF_TEXT, END_OF_TURN, MASK = 256, 257, 258


class Spelling(NamedTuple):
    end_of_turn: str
    mask: str
    tokenizer_class: str = "PreTrainedTokenizerFast"
    end_of_text: str = "<|endoftext|>"
    eos_id: int = END_OF_TEXT


def _one_stop(end_of_turn, mask, other):
    """The family's EOS also ends a turn, so `other`, which is no stop, has the id END_OF_TEXT."""
    return Spelling(end_of_turn, mask, end_of_text=other, eos_id=END_OF_TURN)


SPELLINGS = {
    "LLaDAModelLM": Spelling("<|eot_id|>", "<|mdm_mask|>"),
    "LLaDAMoEModel": Spelling("<|role_end|>", "<|mask|>"),
    "LLaDA2MoeModelLM": Spelling("<|role_end|>", "<|mask|>"),
    "DreamModel": Spelling("<|im_end|>", "<|mask|>", "DreamTokenizer"),
    "SDARForCausalLM": Spelling("<|im_end|>", "<|MASK|>", "Qwen2Tokenizer"),
    "SDARMoeForCausalLM": Spelling("<|im_end|>", "<|MASK|>", "Qwen2Tokenizer"),
    "Fast_dLLM_QwenForCausalLM": Spelling("<|im_end|>", "|<MASK>|", "Qwen2Tokenizer"),
    "A2DQwen3LMHeadModel": Spelling("<|im_end|>", "<|mask|>", "Qwen2Tokenizer"),
    # The real spelling of these two masks is unknown. Their configs give the id.
    "DreamForCausalLM": Spelling("<|im_end|>", "<|stand-in mask|>", "Qwen2Tokenizer"),
    "RND1": Spelling("<|im_end|>", "<|stand-in mask|>", "Qwen2Tokenizer"),
    "NemotronLabsDiffusionModel": _one_stop("<|im_end|>", "<SPECIAL_100>", "<s>"),
    "ILLaDAForCausalLM": _one_stop("<[EOS]>", "<[MASK]>", "<[BOS]>"),
    "StableDiffcoderForCausalLM": _one_stop(
        "<[end▁of▁sentence]>", "<[MASK_TOKEN]>", "<[begin▁of▁sentence]>"
    ),
}


def write_tokenizer(architecture, folder, extra_tokens=()):
    """`extra_tokens` are special, and take the ids after the mask's."""
    spelling = SPELLINGS[architecture]
    name = spelling.tokenizer_class
    special = [spelling.end_of_text, spelling.end_of_turn, spelling.mask, *extra_tokens]
    added = dict(enumerate(special, END_OF_TEXT))
    vocab = {token: i for i, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    config = {
        "tokenizer_class": name,
        "eos_token": added[spelling.eos_id],
        "chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        + spelling.end_of_turn
        + "{% endfor %}",
    }
    if name == "PreTrainedTokenizerFast":
        tokenizer = Tokenizer(models.BPE(vocab, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(special)
        tokenizer.save(str(folder / "tokenizer.json"))
    else:
        config["added_tokens_decoder"] = {
            i: {"content": token, "special": True} for i, token in added.items()
        }
        if architecture in ("DreamModel", "SDARForCausalLM"):
            config["auto_map"] = {"AutoTokenizer": [f"tokenization_absent.{name}", None]}
        (folder / "vocab.json").write_text(json.dumps(vocab))
        (folder / "merges.txt").write_text("#version: 0.2\n")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
