"""Single steps, against figures worked out apart from the code."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from vllm_dllm.policies import Block, Options, Prediction
from vllm_dllm.policies.registry import BUILT_IN
from vllm_dllm.testing.simulator import made_up_model


def first_step(name, confidences, filled_before=0, **keys):
    """One step on a block of masks. Returns the block."""
    policy, width = BUILT_IN[name](made_up_model(False, False)), len(confidences)
    values = np.float32([[o.encode(keys.get(n, o.default)) for n, o in policy.options.items()]])
    state = {
        name: torch.full((1, field.size or width), field.initial, dtype=field.dtype)
        for name, field in policy.fields.items()
    }
    yes, tokens = torch.ones(1, width, dtype=torch.bool), torch.zeros(1, width, dtype=torch.long)
    scalars = [0, width, filled_before, filled_before + width, True, 0, 0]
    block = Block(
        tokens,
        yes,
        ~yes,
        yes,
        ~yes,
        SimpleNamespace(**state),
        *(torch.tensor([[s]]) for s in scalars),
    )
    prediction = Prediction(tokens, tokens, torch.tensor([confidences]), *[tokens.float()] * 4)
    policy.step(block, prediction, Options(policy.options, values, torch.from_numpy(values)))
    return block


def where(flags):
    return flags[0].nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    ("keys", "committed"),
    [({}, [1]), ({"unmask_rule": "factor"}, [1, 2, 3]), ({"tokens_per_step": 2}, [1, 2])],
)
def test_the_threshold_and_factor_rules(keys, committed):
    assert where(first_step("threshold", [0.7, 0.99, 0.9, 0.8], **keys).filled) == committed


def test_ties_go_to_the_lowest_position():
    assert where(first_step("fixed", [0.1] + [0.5] * 40, tokens_per_step=2).filled) == [1, 2]


def test_dicos_seeds_and_clusters():
    confidences = [0.9, 0.8, 0.5, 0.95, 0.2, 0.1, 0.3, 0.2, 0.9, 0.99, 0.9, 0.4]
    block = first_step("dico", confidences, filled_before=12)
    assert where(block.filled) == [0, 3, 8, 10]
    assert where(block.state.clusters) == [0, 1, 2, 3, 8, 9, 10]
    assert BUILT_IN["dico"].phases[block.state.phase] == "divide"
