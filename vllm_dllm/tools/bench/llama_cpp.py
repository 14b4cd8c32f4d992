"""Measure `llama-diffusion-cli` on a real-shape LLaDA."""

import json
import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import load_file

from vllm_dllm.tools.bench import shapes
from vllm_dllm.tools.bench.measure import Result, Workload

PROGRAM = "llama-diffusion-cli"
_NAMES = {
    "blocks": "blk",
    "wte": "token_embd",
    "ln_f": "output_norm",
    "ff_norm": "ffn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "attn_out": "attn_output",
    "ff_proj": "ffn_gate",
    "up_proj": "ffn_up",
}


def is_available() -> bool:
    return bool(shutil.which(PROGRAM) and find_spec("gguf"))


def _write_gguf(folder: Path, dtype: torch.dtype) -> Path:
    import gguf

    path, config = folder / "model.gguf", json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(path, "llada")
    writer.add_block_count(config["n_layers"])
    writer.add_context_length(shapes.CONTEXT)
    writer.add_embedding_length(shapes.HIDDEN)
    writer.add_feed_forward_length(shapes.MLP)
    writer.add_head_count(shapes.HEADS)
    writer.add_head_count_kv(shapes.KV_HEADS)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_causal_attention(False)
    writer.add_diffusion_shift_logits(False)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(shapes.vocabulary(shapes.VOCAB))
    writer.add_token_merges(["aa aa"])  # it insists on one, and this one never applies
    writer.add_bos_token_id(shapes.END)
    writer.add_eos_token_id(shapes.END)
    writer.add_mask_token_id(shapes.MASK)
    writer.add_chat_template("{% for message in messages %}{{ message.content }}{% endfor %}")
    for name, weight in load_file(folder / "model.safetensors").items():
        names = _NAMES | {"ff_out": "ffn_down" if "blocks" in name else "output"}
        name = ".".join(names.get(part, part) for part in name.split(".")[2:])
        if weight.ndim == 2 and dtype == torch.bfloat16:
            raw = weight.view(torch.uint8).numpy()
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def measure_llama_cpp(folder: Path, dtype: torch.dtype, workload: Workload) -> Result:
    """It has no cache, so every step costs the same: time a few, and count the schedule's.

    Its own schedule would also spend steps on the prompt's blocks. Those are not counted.
    """
    prompt_length, block = len(workload.prompts[0]), workload.keys["block_length"]
    length = prompt_length + workload.new_tokens
    flags = {
        "-m": _write_gguf(folder, dtype),
        "-p": "x" * prompt_length,
        **dict.fromkeys(("-c", "-b", "-ub"), length),
        "-t": torch.get_num_threads(),
        "--temp": 0,
        "--diffusion-block-length": block,
        "--diffusion-steps": length // block,
    }
    command = [PROGRAM, *(str(part) for flag in flags.items() for part in flag)]
    ran = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    timing = re.search(r"time per step: ([\d.]+) ?ms", ran.stdout + ran.stderr)
    if ran.returncode or timing is None:
        raise ValueError(f"{PROGRAM} did not run the model: {ran.stderr[-300:]}")
    steps = workload.new_tokens // workload.keys["tokens_per_step"]
    seconds = steps * float(timing[1]) / 1000
    return Result(
        workload.name, "llama.cpp", workload.new_tokens, seconds, None, steps, steps * length
    )
