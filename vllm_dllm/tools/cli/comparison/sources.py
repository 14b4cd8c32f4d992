"""Digests of the checkpoint and the policy's code, which tell when saved answers are outdated.

Only a policy that is named by its file is imported, so that rescoring does not wait for torch.
"""

import ast
import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path

from vllm_dllm.checkpoints import ALL_NAMES, checkpoint_path

# What the engine reads of a folder. A trainer's logs and optimizer state do not count.
_CHECKPOINT_FILES = """config.json generation_config.json *.safetensors *.index.json
pytorch_model*.bin *token*.json *.model *.tiktoken vocab.json merges.txt chat_template.*""".split()
_BUILT_IN = Path(__file__).parents[3] / "policies"
HUB_REVISION = "hub revision"

Digests = dict[str, str]  # by the source's name, such as "checkpoint" or "policy wino"


def outside_policy(name: str) -> EntryPoint | None:
    entries = entry_points(group="vllm_dllm.policies")
    return next((entry for entry in entries if entry.name.lower() == name), None)


class Sources:
    """Each is read once. One that cannot be reached from this machine is left out."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self._checkpoint = checkpoint_digests(model, revision)
        self._policies: dict[str, Digests] = {}

    def of(self, policy: str) -> Digests:
        if policy not in self._policies:
            self._policies[policy] = _policy_digests(policy)
        return self._checkpoint | self._policies[policy]


def checkpoint_digests(model: str, revision: str | None = None) -> Digests:
    is_bundled = model in ALL_NAMES
    folder = checkpoint_path(model) if is_bundled else Path(model)
    if not folder.exists():
        return _hub_revision(model, revision)
    files = {path for pattern in _CHECKPOINT_FILES for path in folder.glob(pattern)}
    return _digests("bundled checkpoint" if is_bundled else "checkpoint", files)


def _hub_revision(model: str, revision: str | None) -> Digests:
    """The commit that an engine would load now. The hub's cache names a folder after it."""
    from huggingface_hub import hf_hub_download

    with suppress(OSError, ValueError):
        config = Path(hf_hub_download(model, "config.json", revision=revision))
        return {HUB_REVISION: config.parent.name}
    return {}


def _policy_digests(name: str) -> Digests:
    if ".py:" in name:
        from vllm_dllm.policies.registry import policy_files

        if name not in policy_files():
            return {}
        file = Path(policy_files()[name][0])
        packages = {path.name for path in file.parent.iterdir() if path.is_dir()} - {"vllm_dllm"}
        return _digests(f"policy {name}", _imported(file.parent, [file.stem], packages))
    if entry := outside_policy(name):
        return _digests(f"policy {name}", _code_of(entry.module))
    if (own := _BUILT_IN / f"{name}.py").is_file():
        shared = {path for path in _code_of(f"vllm_dllm.policies.{name}") if path != own}
        shared = {path for path in shared if path.parent == _BUILT_IN and path.stem != "__init__"}
        own_digest = _digests(f"built-in policy {name}", [own])
        return own_digest | _digests(f"code that {name} shares with other policies", shared)
    return {}


def _digests(source: str, files: Iterable[Path]) -> Digests:
    with ThreadPoolExecutor() as threads:  # a checkpoint's shards are gigabytes each
        digests = list(threads.map(_file_digest, sorted(filter(Path.is_file, files))))
    return {source: hashlib.sha256(b"".join(digests)).hexdigest()} if digests else {}


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _code_of(module: str) -> set[Path]:
    """The module's file, and all that it imports from its own package or from files beside that."""
    package = module.partition(".")[0]
    if (spec := find_spec(package)) is None:
        return set()
    root = Path(next(iter(spec.submodule_search_locations or [spec.origin or ""]))).parent
    return _imported(root, module.split("."), {package})


def _imported(root: Path, module: list[str], packages: set[str]) -> set[Path]:
    """The module's file, and all that it imports from the files and `packages` in `root`."""
    found: set[Path] = set()
    waiting = [module]
    while waiting:
        parts = waiting.pop()
        if parts[0] not in packages and len(parts) > 1:
            continue
        candidates = [root.joinpath(*parts[:-1], f"{parts[-1]}.py")]
        if parts[0] in packages:
            candidates.append(root.joinpath(*parts, "__init__.py"))
        for path in set(filter(Path.is_file, candidates)) - found:
            found.add(path)
            waiting += filter(None, _imports(path, list(path.relative_to(root).parent.parts)))
    return found


def _imports(path: Path, package: list[str]) -> Iterator[list[str]]:
    """The dotted names that may be modules. The engine reports a file that does not parse."""
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) + 1 - node.level] if node.level else []
                base += node.module.split(".") if node.module else []
                yield base
                yield from ([*base, alias.name] for alias in node.names)
