"""Holds the engine's logprobs against other code, on a checkpoint's real weights."""

import gc
import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from torch import Tensor
from vllm import SamplingParams

from vllm_dllm.config.hardware import torch_device
from vllm_dllm.config.sampling import Sampling
from vllm_dllm.config.traits import ModelTraits, Pattern
from vllm_dllm.decoding.defaults import defaults_of
from vllm_dllm.kernels.statistics import allowed_logits
from vllm_dllm.reference.guess import Guesser
from vllm_dllm.reference.sliding_model import DiffusionGemma
from vllm_dllm.reference.transformers_model import load_network
from vllm_dllm.tools.checks.verdicts import LOGPROB_TOLERANCE, Verdict
from vllm_dllm.tools.cli import own_code
from vllm_dllm.tools.cli.answers import Generation


@dataclass(frozen=True)
class FirstPass:
    """The engine's first forward pass on a prompt: its input, and its likeliest tokens."""

    tokens: list[int]
    prompt_length: int
    visible_ends: list[int]  # each position sees those before its own entry
    logprobs: list[dict[int, float]]  # for each masked position


def first_pass(llm: Any, prompt: str) -> FirstPass:
    defaults, tokens = defaults_of(llm), Generation().encode(llm, prompt)["prompt_token_ids"]
    model, keys = defaults.model, {"decoding": "fixed", "tokens_per_step": 1024}
    tokens = model.left_open(tokens)
    if model.bidirectional:
        keys |= {"block_length": 16, "sub_block": 16}
    block = defaults.resolve(keys)["block_length"]
    origin = len(tokens) if model.pattern.blocks_follow_prompt else 0
    filled = (len(tokens) - origin) % block
    params = SamplingParams(
        max_tokens=block - filled,
        temperature=0,
        seed=0,
        logprobs=5,
        ignore_eos=True,
        extra_args=keys | {"sub_block": block},
    )
    (request,) = llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
    (answer,) = request.outputs
    rows = [{token: entry.logprob for token, entry in row.items()} for row in answer.logprobs]
    start = len(tokens) - filled
    # A token that opens the block has a step of its own, before the pass that we compare.
    if model.pattern.opens_blocks and not filled and block > 1:
        tokens, rows = [*tokens, answer.token_ids[0]], rows[1:]
    ends = _visible_ends(model.pattern, start, block + len(model.closing_ids), origin)
    canvas = [model.mask_id] * len(rows) + list(model.closing_ids)
    if model.pattern.noisy_blocks:
        noise = Guesser(model, Sampling(), tokens, "raw").noise
        canvas = list(map(noise, range(len(tokens), len(tokens) + len(rows))))
    return FirstPass(tokens + canvas, len(tokens), ends, rows)


def _visible_ends(pattern: Pattern, start: int, block: int, origin: int) -> list[int]:
    """Of a text whose open block is at `start`."""
    ends = []
    for position in range(start + block):
        is_causal = pattern.is_causal_model if position < start else pattern.causal_blocks
        own = position + 1 if is_causal else position - (position - origin) % block + block
        ends.append(start + block if pattern.bidirectional else own)
    return ends


@torch.inference_mode()
def _backbone_logits(folder: Path, dtype: torch.dtype, passes: list[FirstPass]) -> list[Tensor]:
    network, results = load_network(folder, dtype, device := torch_device()), []
    for first in passes:
        ids = torch.tensor([first.tokens], device=device)
        mask = own_code.attention_mask(first.visible_ends).to(device)
        positions = torch.arange(len(first.tokens), device=device)[None]
        embeds = network.embed_tokens(ids)
        if isinstance(network, DiffusionGemma):
            hidden, _ = network.denoise(
                embeds, positions, mask, None, 0 * embeds, first.prompt_length
            )
        else:
            hidden, _ = network(embeds, positions, mask, None)
        results.append(network.lm_head(hidden[0]).cpu())
    return results


def _own_logits(
    folder: Path, dtype: torch.dtype, passes: list[FirstPass], release: str
) -> list[Tensor]:
    """`release` of transformers goes into a temporary folder, for that process alone."""
    gc.collect()
    torch.cuda.empty_cache()
    job = {
        "folder": str(folder),
        "dtype": str(dtype).removeprefix("torch."),
        "device": str(torch_device()),
        "inputs": [(first.tokens, first.visible_ends) for first in passes],
    }
    with TemporaryDirectory() as workspace:
        site, job_file, logits_file = (Path(workspace, n) for n in ("site", "job", "logits"))
        job_file.write_text(json.dumps(job))
        install = ["-m", "uv", "pip", "install", "--python", sys.executable, "--target", str(site)]
        _python([*install, f"transformers=={release}", f"numpy=={version('numpy')}"], {})
        paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        _python(["-P", own_code.__file__, str(job_file), str(logits_file)], {"PYTHONPATH": paths})
        return torch.load(logits_file)


def _python(arguments: list[str], variables: dict[str, str]) -> None:
    ran = subprocess.run(
        [sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True
    )
    if ran.returncode:
        raise ValueError(" ".join(ran.stderr.strip().splitlines()[-1:]))


def _compare(
    other: Callable[[], list[Tensor]],
    passes: list[FirstPass],
    model: ModelTraits,
    dtype: torch.dtype,
) -> Verdict:
    try:
        results = other()
    except ValueError as error:
        return Verdict.crashed(error)
    gaps = []
    for first, logits in zip(passes, results, strict=True):
        masked = logits[first.prompt_length - model.shifted :].clone()
        theirs = allowed_logits(masked, model).log_softmax(-1)
        for position, ours in enumerate(first.logprobs):
            gaps += [abs(float(theirs[position, t]) - value) for t, value in ours.items()]
    mean = sum(gaps) / len(gaps)
    detail = f"logprobs differ by {mean:.1e} on average, {max(gaps):.1e} at most"
    return Verdict.of(mean <= LOGPROB_TOLERANCE[dtype], detail)


def check_against_other_code(
    config: Any, model: ModelTraits, passes: list[FirstPass], trusted: bool, release: str | None
) -> dict[str, Verdict]:
    """`config` is vLLM's model config, and `release` is one of transformers."""
    folder, dtype = Path(config.model), config.dtype
    if not folder.is_dir():
        wanted = ["*.json", "*.py", "*.safetensors"]
        folder = Path(
            snapshot_download(config.model, revision=config.revision, allow_patterns=wanted)
        )
    transformers.logging.disable_progress_bar()
    compare = partial(_compare, passes=passes, model=model, dtype=dtype)
    backbone = compare(partial(_backbone_logits, folder, dtype, passes))
    if not getattr(config.hf_config, "auto_map", None):
        own = Verdict.skipped("the checkpoint has none")
    elif not trusted:
        own = Verdict.skipped("add --trust-remote-code to run it")
    else:
        release = release or ("4.52.4" if config.hf_config.model_type == "sdar" else "4.57.1")
        result, detail = compare(partial(_own_logits, folder, dtype, passes, release))
        own = Verdict(result, f"{detail} (transformers {release})")
    return {"transformers' backbone": backbone, "the checkpoint's own code": own}
