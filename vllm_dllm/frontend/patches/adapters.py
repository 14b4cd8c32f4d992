"""The patch that turns a LoRA adapter which does not fit into a 4xx, when it is loaded."""

from functools import wraps
from http import HTTPStatus
from typing import Any

from vllm_dllm.scheduler.side_channel import ADAPTER_REFUSAL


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
