"""pyproject.toml describes the package. This only stops a build that would leave parts out."""

from pathlib import Path

from setuptools import setup

for name in ("model_executor", "scheduler"):
    if not Path(__file__).parent.joinpath("vllm_dllm", name, "__init__.py").is_file():
        raise SystemExit(
            f"vllm_dllm/{name} must be a symbolic link to ../{name}, or the package would lack "
            "that folder. Some archives, and git with core.symlinks=false, do not keep links. "
            f"Restore it with: ln -sfn ../{name} vllm_dllm/{name}"
        )

setup()
