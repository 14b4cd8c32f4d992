"""The key `live`: a stream's chunk for every step, with the open block in its choice."""

import json
import time
from typing import Any

from vllm_dllm.frontend.report import Canvas
from vllm_dllm.frontend.server.exchange import Exchange

CHAT, COMPLETION = "chat.completion.chunk", "text_completion"
CHUNK_KINDS = {"/v1/chat/completions": CHAT, "/v1/completions": COMPLETION}
"""The routes whose streams can carry a canvas."""


def canvas_json(canvas: Canvas, tokenizer: Any) -> dict[str, Any]:
    texts = [None if token is None else tokenizer.decode([token]) for token in canvas.token_ids]
    return {**canvas._asdict(), "tokens": texts}


def add_canvas(choice: dict[str, Any], exchange: Exchange) -> None:
    if canvas := exchange.canvases.pop(choice["index"], None):
        choice["canvas"] = canvas


async def send_leftover_canvases(exchange: Exchange, request_id: str, indices: range) -> None:
    """vLLM writes no chunk for a step that gave it nothing to say, so we write that one.

    `request_id` and the choices' `indices` are those of one prompt.
    """
    assert exchange.send and exchange.origin
    kind = CHUNK_KINDS[exchange.path]
    for index in filter(exchange.canvases.__contains__, indices):
        choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": None}
        choice["delta" if kind == CHAT else "text"] = {} if kind == CHAT else ""
        add_canvas(choice, exchange)
        chunk = {
            "id": request_id if kind == CHAT else request_id.rpartition("-")[0],
            "object": kind,
            "created": int(time.time()),
            "model": exchange.model_name,
            "choices": [choice],
        }
        body = f"data: {json.dumps(chunk)}\n\n".encode()
        await exchange.send({"type": "http.response.body", "body": body, "more_body": True})
