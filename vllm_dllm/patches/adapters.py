"""Patches that turn a LoRA adapter which does not fit into an error of its own request."""

import inspect
from collections.abc import Callable
from functools import wraps
from http import HTTPStatus
from typing import Any

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_dllm.config.engine import decoding_defaults
from vllm_dllm.frontend.admission import RequestError
from vllm_dllm.scheduler.side_channel import ADAPTER_REFUSAL


def apply() -> None:
    """vLLM loads a request's adapter in the middle of a step, where an error ends the engine.

    So the workers are asked first, once for each adapter. This relies on every request passing
    through `add_request`. Delete it when a failure to load an adapter fails only its request.
    """
    add, add_async = LLMEngine.add_request, AsyncLLM.add_request

    @wraps(add)
    def check_and_add(self: LLMEngine, *args: Any, **kwargs: Any) -> Any:
        if adapter := _unchecked_adapter(self, add, args, kwargs):
            _accept(self, adapter, self.collective_rpc("adapter_fault", args=adapter))
        return add(self, *args, **kwargs)

    @wraps(add_async)
    async def check_and_add_async(self: AsyncLLM, *args: Any, **kwargs: Any) -> Any:
        if adapter := _unchecked_adapter(self, add_async, args, kwargs):
            _accept(self, adapter, await self.collective_rpc("adapter_fault", args=adapter))
        return await add_async(self, *args, **kwargs)

    LLMEngine.add_request, AsyncLLM.add_request = check_and_add, check_and_add_async


def _unchecked_adapter(
    engine: Any, add: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...] | None:
    """The arguments of the workers' `adapter_fault`, if this request needs it."""
    if not (engine.vllm_config.lora_config and decoding_defaults(engine.vllm_config)):
        return None
    lora = inspect.signature(add).bind(engine, *args, **kwargs).arguments.get("lora_request")
    if lora is None:
        return None
    adapter = lora.lora_name, lora.lora_int_id, lora.lora_path, lora.load_inplace
    checked = vars(engine).setdefault("checked_adapters", set())
    return adapter if lora.load_inplace or adapter not in checked else None


def _accept(engine: Any, adapter: tuple[Any, ...], faults: list[str | None]) -> None:
    if fault := next(filter(None, faults), None):
        raise RequestError(fault)
    engine.checked_adapters.add(adapter)


def patch_routes() -> None:
    """vLLM answers 500 whenever a worker refuses an adapter.

    This relies on the worker's message reaching the reply. Delete it when the worker's kind of
    error does.
    """
    from vllm.entrypoints.openai.models.serving import OpenAIServingModels
    from vllm.entrypoints.serve import create_error_response

    load = OpenAIServingModels.load_lora_adapter

    @wraps(load)
    async def load_or_refuse(self: OpenAIServingModels, *args: Any, **kwargs: Any) -> Any:
        reply = await load(self, *args, **kwargs)
        if isinstance(reply, str) or reply.error.code != HTTPStatus.INTERNAL_SERVER_ERROR:
            return reply
        _, refusal, reason = reply.error.message.partition(ADAPTER_REFUSAL)
        return create_error_response(refusal + reason) if refusal else reply

    OpenAIServingModels.load_lora_adapter = load_or_refuse
