"""Who may do what on a server that has keys. vLLM's own check guards only some paths."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.exceptions import GracefulHTTPError

from vllm_dllm.decoding.api_keys import API_KEYS, digest_of
from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.frontend.server.errors import error_reply
from vllm_dllm.frontend.server.request_fields import ROUTES

TENANT = "vllm_dllm.tenant"  # its key in a request's ASGI scope
# Probes, and pages that describe the server. Any other path needs a key, even one that is new.
_OPEN = re.compile(r"/(health|ping|load|version|metrics/?|docs|redoc|openapi\.json|static/.*)")
_TENANTS_POSTS = {*ROUTES, "/tokenize", "/detokenize", "/v1/messages/count_tokens"}
_STORED_RESPONSE = re.compile(r"/v1/responses/([^/]+)(/cancel)?")


@dataclass(frozen=True)
class Tenant:
    """The holder of a key that some aliases list."""

    aliases: tuple[str, ...]
    tag: str
    """Marks what is the tenant's own: its pages in the prefix cache, and its stored responses."""

    def check_model(self, model: str | None) -> str:
        """Returns the alias to serve. Another's gets the answer of a name that does not exist."""
        if model and model not in self.aliases:
            raise GracefulHTTPError(
                f"The model {model!r:.80} does not exist. This key has {', '.join(self.aliases)}.",
                HTTPStatus.NOT_FOUND,
            )
        return model or self.aliases[0]

    def check_response(self, response_id: str) -> None:
        if not response_id.endswith(self.tag):
            message = f"Response with id {response_id!r:.80} not found."
            raise GracefulHTTPError(message, HTTPStatus.NOT_FOUND)


def tenants_of(defaults: DecodingDefaults) -> dict[str, Tenant]:
    """By the digest of each key. A tag comes from names alone, so it tells nothing of its key."""
    aliases: dict[str, list[str]] = {}
    for name, own in defaults.aliases.items():
        for digest in dict.fromkeys(own.operator[API_KEYS]):
            aliases.setdefault(digest, []).append(name)
    return {
        digest: Tenant(tuple(names), hashlib.sha256(repr((n, names)).encode()).hexdigest()[:16])
        for n, (digest, names) in enumerate(aliases.items())
    }


class Access:
    """An ASGI middleware. A key that an alias lists is a tenant's, even if --api-key has it too."""

    def __init__(self, app: ASGIApp, tokens: Iterable[str], tenants: dict[str, Tenant]) -> None:
        self._app, self._tenants = app, tenants
        self._operators = {digest_of(token.encode()) for token in tokens}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._app
        if scope["type"] != "lifespan" and scope.get("method") != "OPTIONS":
            path = get_route_path(scope)
            try:
                handler = self._app if _OPEN.fullmatch(path) else await self._admit(path, scope)
            except GracefulHTTPError as refusal:
                handler = error_reply(path, refusal)
        await handler(scope, receive, send)

    async def _admit(self, path: str, scope: Scope) -> ASGIApp:
        digests = [digest_of(key.encode("latin-1")) for key in _keys_in(Headers(scope=scope))]
        tenant = next(filter(None, map(self._tenants.get, digests)), None)
        if tenant is None:
            if self._operators.isdisjoint(digests):
                raise GracefulHTTPError(
                    "Unauthorized. Send a key as `Authorization: Bearer KEY` or `x-api-key: KEY`.",
                    HTTPStatus.UNAUTHORIZED,
                )
            return self._app
        scope[TENANT] = tenant
        if path == "/v1/models":
            return await _models_of(tenant, scope["app"].state)
        if stored := _STORED_RESPONSE.fullmatch(path):
            tenant.check_response(stored[1])
        elif path not in _TENANTS_POSTS:
            raise GracefulHTTPError(f"An alias's key cannot use {path:.80}.", HTTPStatus.FORBIDDEN)
        return self._app


def _keys_in(headers: Headers) -> list[str]:
    """OpenAI's clients send the first header, and Anthropic's the second."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return [key for key in keys if key]


async def _models_of(tenant: Tenant, state: Any) -> Response:
    listed = (await state.openai_serving_models.show_available_models()).model_dump()
    own = [card for card in listed["data"] if card["id"] in tenant.aliases]
    return JSONResponse(listed | {"data": [card | {"root": card["id"]} for card in own]})
