"""The reply to a request that is refused before it reaches a route."""

from starlette.responses import JSONResponse
from vllm.entrypoints.anthropic.api_router import translate_error_response
from vllm.entrypoints.serve import create_error_response


def error_reply(path: str, refusal: Exception) -> JSONResponse:
    error = create_error_response(refusal)
    if path.startswith("/v1/messages"):
        return translate_error_response(error)
    return JSONResponse(error.model_dump(), error.error.code)
