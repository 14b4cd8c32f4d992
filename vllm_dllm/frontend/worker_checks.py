"""What only the workers can tell: whether an adapter fits, and which outside policies failed."""

import asyncio
from pathlib import Path
from typing import Any

from vllm_dllm.frontend.admission import RequestError
from vllm_dllm.policies.registry import BUILT_IN, policy_names


class WorkerChecks:
    """It remembers the answers, since a question must wait for the pass that is under way."""

    def __init__(self) -> None:
        has_outside_policies = set(policy_names()) != BUILT_IN.keys()
        self.failed_policies: dict[str, str] | None = None if has_outside_policies else {}
        """Why each of them cannot run. None until the workers have been asked."""
        self._fit: dict[int, Any] = {}  # by an adapter's id, its files as they were when checked

    @classmethod
    def of(cls, engine: Any) -> "WorkerChecks":
        """`engine` is an LLMEngine, an AsyncLLM, or the input processor of one."""
        holder = vars(getattr(engine, "input_processor", engine))
        if "worker_checks" not in holder:
            holder["worker_checks"] = cls()
        return holder["worker_checks"]

    def run(self, engine: Any, lora: Any) -> None:
        if self.failed_policies is None:
            self.failed_policies = engine.collective_rpc("failed_policies")[0]
        if lora and engine.vllm_config.lora_config and self._is_new(lora, files := _files_of(lora)):
            self._accept(lora, files, engine.collective_rpc("adapter_fault", args=_fields(lora)))

    async def run_async(self, engine: Any, lora: Any) -> None:
        if self.failed_policies is None:
            self.failed_policies = (await engine.collective_rpc("failed_policies"))[0]
        if not (lora and engine.vllm_config.lora_config):
            return
        if self._is_new(lora, files := await asyncio.to_thread(_files_of, lora)):
            faults = await engine.collective_rpc("adapter_fault", args=_fields(lora))
            self._accept(lora, files, faults)

    def _is_new(self, lora: Any, files: Any) -> bool:
        return lora.load_inplace or files is None or self._fit.get(lora.lora_int_id) != files

    def _accept(self, lora: Any, files: Any, faults: list[str | None]) -> None:
        if fault := next(filter(None, faults), None):
            raise RequestError(fault, "model")
        self._fit[lora.lora_int_id] = files


def _fields(lora: Any) -> tuple[Any, ...]:
    return lora.lora_name, lora.lora_int_id, lora.lora_path, lora.load_inplace


def _files_of(lora: Any) -> Any:
    """Their names, sizes and times. None if the folder has gone. A hub's name stands for itself."""
    folder = Path(lora.lora_path).expanduser()
    try:
        stats = {file: file.stat() for file in folder.iterdir()}
    except OSError:
        return None if folder.is_absolute() else lora.lora_path
    return {file: (stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()} or None
