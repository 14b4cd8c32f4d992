"""Importing this module registers the model type `vllm-dllm` with lm-evaluation-harness."""

from vllm_dllm.tools.cli.harness.model import DiffusionLM as DiffusionLM
