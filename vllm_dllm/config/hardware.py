"""What this machine computes on."""

import torch


def has_native_bfloat16() -> bool:
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def torch_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe_hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    name = torch.cpu.get_capabilities().get("cpu_name") or "a CPU"
    bfloat16 = "with" if has_native_bfloat16() else "without"
    return f"{name}, {torch.get_num_threads()} threads, {bfloat16} native bfloat16"
