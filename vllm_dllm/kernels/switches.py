"""`VLLM_DLLM_DISABLE` names the fast paths that must give way to their plain twins."""

import os

VARIABLE = "VLLM_DLLM_DISABLE"
FAST_PATHS = (
    "flash_attention",
    "split_keys",
    "fused_write",
    "head",
    "embedding",
    "compile",
    "layers",
    "cpu_attention",
)


def disabled() -> set[str]:
    names = {name.strip() for name in os.environ.get(VARIABLE, "").split(",")} - {""}
    if unknown := sorted(names.difference(FAST_PATHS)):
        raise ValueError(
            f"{VARIABLE} names {', '.join(map(repr, unknown))}, which is no fast path. "
            f"Choose from {', '.join(FAST_PATHS)}, with commas between them."
        )
    return names


def setting_without(*fast_paths: str) -> str:
    """The variable's value that turns these off too."""
    return ",".join(sorted({*disabled(), *fast_paths}))


def enabled(fast_path: str) -> bool:
    assert fast_path in FAST_PATHS
    return fast_path not in disabled()
