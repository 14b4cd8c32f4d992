"""`fixed`: the same number of tokens in every step."""

from vllm_dllm.policies.base import Block, Policy, Prediction
from vllm_dllm.policies.options import Options
from vllm_dllm.policies.select import ORDER, TOKENS_PER_STEP, priority, top


class Fixed(Policy):
    options = {"tokens_per_step": TOKENS_PER_STEP, "order": ORDER}

    def step(self, block: Block, prediction: Prediction, options: Options) -> None:
        chosen = top(priority(prediction, options), block.masked, options.tokens_per_step)
        block.commit(chosen, prediction.candidate)
