"""The most that the engine could ever give one request."""

from vllm.config import VllmConfig
from vllm.tokenizers import TokenizerLike


def characters_in_the_context(context: int, tokenizer: TokenizerLike) -> int:
    """No longer text can fit, so it can be refused before it is tokenized."""
    return context * tokenizer.max_chars_per_token


def rows_in_a_pass(config: VllmConfig) -> int:
    scheduler = config.scheduler_config
    return scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens


def positions_in_the_cache(config: VllmConfig) -> int:
    cache = config.cache_config
    return (cache.num_gpu_blocks - 1) * cache.block_size  # vLLM keeps one page for itself
