"""Ask the weights which row predicts a mask, since a config and a name may not tell.

A shifted family and an unshifted one can have the same files. Read the wrong way, either writes
nonsense with no error. One pass over plain English shows which reading the weights learnt.
"""

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_dllm.config.traits import NO_MASK
from vllm_dllm.kernels.attention import SCRATCH, Sight
from vllm_dllm.model_executor.backbone import Backbone
from vllm_dllm.model_executor.formats.families import FAMILIES
from vllm_dllm.model_executor.ranks import on_each_rank
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.rows import PassRows

_TEXT = (
    "The days of the week are Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday. "
    "There are seven days in a week, and there are twelve months in a year. The first month of "
    "the year is January, and the last month of the year is December."
)
_FIRST_MASK, _EVERY, _FEWEST_MASKS = 7, 4, 6
# Mean losses, in nats. Random weights and toys are good at neither reading, and so pass.
_GOOD, _FAR_WORSE = 3.0, 3.0


def check_shift(config: VllmConfig, denoiser: Denoiser, backbone: Backbone) -> None:
    """Every rank must call this."""
    model_config, model = config.model_config, denoiser.model
    room = min(model_config.max_model_len, len(denoiser.head.hidden))
    tokens = np.array(cached_tokenizer_from_config(model_config).encode(_TEXT)[:room])
    masks = np.arange(_FIRST_MASK, len(tokens), _EVERY)
    if len(masks) < _FEWEST_MASKS or tokens.max() >= model.vocab_size or model.mask_id == NO_MASK:
        return
    own_row, row_before = on_each_rank(_losses(denoiser, backbone, tokens, masks))[0]
    assumed, other = (row_before, own_row) if model.shifted else (own_row, row_before)
    if other < _GOOD and assumed > other + _FAR_WORSE:
        raise ValueError(_complaint(config, model.shifted, assumed, other))


def _losses(
    denoiser: Denoiser, backbone: Backbone, tokens: np.ndarray, masks: np.ndarray
) -> list[float]:
    """The mean loss of the masked tokens, as their own rows predict them and as those before do."""
    positions, head = np.arange(len(tokens)), denoiser.head
    sight = np.zeros((len(Sight._fields), len(tokens)), np.int32)
    rows = Sight(*sight)
    rows.own_key[:] = SCRATCH
    # Every family that is not bidirectional has some sense of the order from left to right.
    rows.group_end[:] = len(tokens) if denoiser.model.bidirectional else positions + 1
    ids = tokens.copy()
    ids[masks] = denoiser.model.mask_id
    inputs, run = backbone.plan(PassRows.made_up(ids, positions, sight), [""])
    denoiser.run([inputs], run)

    def loss(rows: np.ndarray) -> float:
        index, targets = (torch.from_numpy(a).to(head.hidden.device) for a in (rows, tokens[masks]))
        logits = head.compute_logits(head.hidden[index]).float()
        return float(torch.nn.functional.cross_entropy(logits, targets))

    return [loss(masks), loss(masks - 1)]


def _complaint(config: VllmConfig, shifted: bool, assumed: float, other: float) -> str:
    family, evidence = config.model_config.diffusion_identity
    readings = "its own row", "the row before"
    fitting = [
        key
        for key, each in FAMILIES.items()
        if config.model_config.architecture in each.architectures
        and each.pattern.shifts_masks != shifted
        and not each.refusal
    ]
    remedy = "No family of this architecture predicts that way."
    if fitting:
        remedy = f"""Give --decoding-config '{{"family": "{'" or "'.join(fitting)}"}}'."""
    return (
        f"This checkpoint was taken for {family.name}, by {evidence}. That family predicts a mask "
        f"from {readings[shifted]}, but these weights predict it from {readings[not shifted]}: "
        f"their loss on plain English is {other:.1f} that way, and {assumed:.1f} the other. "
        + remedy
    )
