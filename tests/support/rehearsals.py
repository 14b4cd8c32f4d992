"""What the tests of the GPU's rehearsal run in new processes, where vLLM has chosen no platform."""

from types import SimpleNamespace
from unittest.mock import patch

import torch

from vllm_dllm.tools.rehearsal.cards import CARDS, SMALL
from vllm_dllm.tools.rehearsal.engine import rehearsal_of
from vllm_dllm.tools.rehearsal.footprint import measure
from vllm_dllm.tools.rehearsal.passes import kinds_of, run_passes


def rehearse_every_kind(model):
    with rehearsal_of(model, CARDS[model]) as rehearsal:
        footprint, config = measure(model, rehearsal), rehearsal.llm.llm_engine.vllm_config
        kinds = kinds_of(rehearsal.runner.denoiser.model.pattern)
        return SimpleNamespace(
            footprint=footprint,
            seen={kind: run_passes(rehearsal, kind) for kind in kinds},
            cached_tokens=config.cache_config.num_gpu_blocks * config.cache_config.block_size,
            context=config.model_config.max_model_len,
            timed_rows=rehearsal.runner.denoiser.lookahead.quotas.costs.rows[-2],
            pass_rows=config.scheduler_config.max_num_batched_tokens,
        )


def errors_of_planted_faults():
    """Each fault is in the product's own code, in a model of one layer."""
    from vllm_dllm.policies.fixed import Fixed

    def mixes_devices(self, block, prediction, options, step=Fixed.step):
        prediction.confidence = prediction.confidence + torch.zeros(block.tokens.size(1))
        step(self, block, prediction, options)

    def reads_the_device(self, block, prediction, options, step=Fixed.step):
        if block.masked.any():
            step(self, block, prediction, options)

    def moves_a_table(rehearsal):
        head = rehearsal.runner.denoiser.head
        head.predictions = head.predictions.clone()

    def builds_a_table(rehearsal):
        rehearsal.runner.denoiser.head.late = rehearsal.runner.denoiser.head.hidden.clone()

    small = {"hf_overrides": {"num_hidden_layers": 1}, "max_model_len": 64, "max_num_seqs": 4}
    small |= {"max_num_batched_tokens": 64, "decoding": {"policies": "fixed"}}
    errors = {}
    for name, step, spoil in (
        ("none", Fixed.step, id),
        ("mixes devices", mixes_devices, id),
        ("reads the device", reads_the_device, id),
        ("builds a table", Fixed.step, builds_a_table),
        ("moves a table", Fixed.step, moves_a_table),
    ):
        try:
            with patch.object(Fixed, "step", step), rehearsal_of("SDAR-8B", SMALL, **small) as own:
                spoil(own)
                run_passes(own, "plain")
        except Exception as error:
            errors[name] = type(error).__name__
    return errors
