"""What only the workers can tell: whether an adapter fits, and which outside policies failed."""

import asyncio
from typing import Any

from vllm.utils import random_uuid

from vllm_dllm.config.adapter_files import version_of
from vllm_dllm.frontend.admission import RequestError
from vllm_dllm.policies.registry import BUILT_IN, policy_names


class WorkerChecks:
    """It remembers the answers, since a question must wait for the pass that is under way."""

    def __init__(self) -> None:
        has_outside_policies = set(policy_names()) != BUILT_IN.keys()
        self.failed_policies: dict[str, str] | None = None if has_outside_policies else {}
        """Why each of them cannot run. None until the workers have been asked."""
        # By an adapter's id, the version of its folder, if the workers use just that version.
        self._versions: dict[int, str | None] = {}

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
        if not (lora and engine.vllm_config.lora_config):
            return
        if self._is_new(lora, version := version_of(lora.lora_path)):
            self._accept(lora, version, engine.collective_rpc("check_adapter", args=_fields(lora)))

    async def run_async(self, engine: Any, lora: Any) -> None:
        if self.failed_policies is None:
            self.failed_policies = (await engine.collective_rpc("failed_policies"))[0]
        if not (lora and engine.vllm_config.lora_config):
            return
        if self._is_new(lora, version := await asyncio.to_thread(version_of, lora.lora_path)):
            answers = await engine.collective_rpc("check_adapter", args=_fields(lora))
            self._accept(lora, version, answers)

    def salt_of(self, lora: Any) -> str:
        """vLLM's prefix cache knows an adapter only by its name and path. Where the weights in use
        may not be the folder's, the request shares no page."""
        return self._versions.get(lora.lora_int_id) or random_uuid()

    def _is_new(self, lora: Any, version: str | None) -> bool:
        known = self._versions.get(lora.lora_int_id)
        return lora.load_inplace or version is None or version != known

    def _accept(self, lora: Any, version: str | None, answers: list[Any]) -> None:
        """Each worker answers with a fault, and with the version that it has in memory."""
        if fault := next(filter(None, (fault for fault, _ in answers)), None):
            raise RequestError(fault, "model")
        _, in_memory = answers[0]
        self._versions[lora.lora_int_id] = version if in_memory in (None, version) else None


def _fields(lora: Any) -> tuple[Any, ...]:
    return lora.lora_name, lora.lora_int_id, lora.lora_path, lora.load_inplace
