"""The checks that every policy must pass. They need torch, but no vLLM and no checkpoint."""

from vllm_dllm.testing.checks import check_policy

__all__ = ["check_policy"]
