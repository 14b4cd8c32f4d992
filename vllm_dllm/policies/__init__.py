"""Decoding policies, and all that is needed to write one. Nothing here imports vLLM."""

from vllm_dllm.policies.base import Block, Field, Policy, Prediction
from vllm_dllm.policies.options import Choice, Flag, Integer, Number, Options
from vllm_dllm.policies.select import ORDER, PICK_OPTIONS, pick, priority, top

__all__ = [
    "ORDER",
    "PICK_OPTIONS",
    "Block",
    "Choice",
    "Field",
    "Flag",
    "Integer",
    "Number",
    "Options",
    "Policy",
    "Prediction",
    "pick",
    "priority",
    "top",
]
