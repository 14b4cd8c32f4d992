"""What a paper states beside its figures: versions, device, type, revision and every option."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from vllm_dllm.tools.cli.comparison.sources import Digests, outside_policy

_PACKAGES = {
    "vllm_dllm_version": "vllm-dllm",
    "vllm_version": "vllm",
    "torch_version": "torch",
    "transformers_version": "transformers",
}
SHARED_FIELDS = (*_PACKAGES, "device", "dtype", "model_revision")  # alike in one engine
FIELDS = (*SHARED_FIELDS, "policy_package")

Setup = dict[str, str | None]


def setup_of(llm: Any, policy: str, digests: Digests) -> Setup:
    from vllm_dllm.config.hardware import describe_hardware

    model, entry = llm.llm_engine.vllm_config.model_config, outside_policy(policy)
    source = entry.dist if entry else None
    folder = digests.get("checkpoint") or digests.get("bundled checkpoint")
    # vLLM's revision is the name that was asked for, and carries the commit that it stood for.
    commit = getattr(model.revision, "resolved", model.revision)
    return {
        **{field: version(package) for field, package in _PACKAGES.items()},
        "device": describe_hardware(),
        "dtype": str(model.dtype).removeprefix("torch."),
        "model_revision": f"sha256:{folder}" if folder else commit,
        "policy_package": f"{source.name} {source.version}" if source else None,
    }


def joined(setups: Sequence[Setup]) -> Setup:
    """A setting that was resumed elsewhere lists each value that a field had."""

    def listed(field: str) -> str | None:
        values = dict.fromkeys(setup.get(field) for setup in setups)
        return "; ".join(value or "unknown" for value in values) if any(values) else None

    return {field: listed(field) for field in FIELDS}


def differing(setups: Sequence[Setup]) -> list[str]:
    """The fields that are known to differ, although one engine would have had one value."""
    return [f for f in SHARED_FIELDS if len({setup.get(f) for setup in setups} - {None}) > 1]
