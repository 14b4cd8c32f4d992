"""The server's door: check each body before vLLM parses it, and count each request by its alias."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from starlette._utils import get_route_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.exceptions import GracefulHTTPError

from vllm_dllm.decoding.defaults import decoding_defaults
from vllm_dllm.decoding.presets import normalise
from vllm_dllm.frontend.admission import RequestError
from vllm_dllm.frontend.blanks import BLANKS
from vllm_dllm.frontend.capacity import characters_in_the_context
from vllm_dllm.frontend.server.access import TENANT
from vllm_dllm.frontend.server.bodies import check_sizes
from vllm_dllm.frontend.server.errors import error_reply
from vllm_dllm.frontend.server.exchange import Exchange, current_exchange
from vllm_dllm.frontend.server.grammar_trials import GrammarTrials
from vllm_dllm.frontend.server.metrics import Bill, TenantMetrics
from vllm_dllm.frontend.server.request_fields import ROUTES, check_fields

# Clients' routes begin with these. The operator's, which may carry weights, are left alone.
_CLIENTS_PATHS = ("/v1/", "/inference/", "/tokenize", "/detokenize", *ROUTES)
_SMALL_BODY = 16 << 10  # checking it takes less time than handing it to a thread


class Gate:
    def __init__(self, engine: Any) -> None:
        """`engine` is an AsyncLLM."""
        config, tokenizer = engine.vllm_config, engine.get_tokenizer()
        defaults = decoding_defaults(config)
        assert defaults is not None
        self._defaults = defaults
        self._context_chars = characters_in_the_context(
            config.model_config.max_model_len, tokenizer
        )
        GrammarTrials.of(engine).fork_now()
        self._metrics = TenantMetrics(config.model_config.served_model_name, defaults.aliases)
        self._open, self._stopping = 0, False

    def drain(self, seconds: float) -> None:
        """Take no new request, and wait for the open ones. Call it from another thread."""
        if self._stopping:
            return
        deadline, self._stopping = time.monotonic() + seconds, True
        while self._open and time.monotonic() < deadline:
            time.sleep(0.02)

    def around(self, app: ASGIApp) -> ASGIApp:
        """An ASGI middleware."""

        async def handle(scope: Scope, receive: Receive, send: Send) -> None:
            path = get_route_path(scope) if scope.get("method") == "POST" else ""
            if path.startswith(_CLIENTS_PATHS):
                await self._handle(app, path, scope, receive, send)
            else:
                await app(scope, receive, send)

        return handle

    async def _handle(
        self, app: ASGIApp, path: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        bill, tenant = Bill(self._metrics), scope.get(TENANT)
        exchange = Exchange(bill=bill, tenant=tenant, path=path, send=send)
        bill.set_alias(tenant.aliases[0] if tenant else "")
        status: int | None = None

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        token = current_exchange.set(exchange)
        self._open += 1
        try:
            try:
                body = await self._read(receive)
                if len(body) <= _SMALL_BODY:
                    body = self._check(body, bill, exchange)
                else:
                    body = await asyncio.to_thread(self._check, body, bill, exchange)
            except (RequestError, GracefulHTTPError) as refusal:
                await error_reply(path, refusal)(scope, receive, send_and_note)
            else:
                await app(scope, _replaying(body, receive), send_and_note)
        except Exception:
            status = HTTPStatus.INTERNAL_SERVER_ERROR
            raise
        finally:
            self._open -= 1
            exchange.close()
            current_exchange.reset(token)
            if path in ROUTES:
                bill.close(exchange.failure or status)

    async def _read(self, receive: Receive) -> bytes:
        """A body past the limit is read to its end and dropped, so that its sender gets a reply."""
        chunks, size, most = [], 0, self._defaults.operator["max_body_bytes"]
        while True:
            message = await receive()
            size += len(chunk := message.get("body", b""))
            if size <= most:
                chunks.append(chunk)
            if not message.get("more_body"):
                break
        if size > most:
            raise GracefulHTTPError(
                f"The body has {size} bytes, and max_body_bytes is {most}.",
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            )
        return b"".join(chunks)

    def _check(self, body: bytes, bill: Bill, exchange: Exchange) -> bytes:
        """Returns the body for vLLM to parse."""
        try:
            fields = json.loads(body)
        except RecursionError:
            raise RequestError("The body is nested too deeply.") from None
        except ValueError:
            return body  # vLLM says what is wrong with it
        if not isinstance(fields, dict):
            return body
        model, tenant, exchange.field_names = fields.get("model"), exchange.tenant, set(fields)
        alias = model if isinstance(model, str) and model in self._defaults.aliases else ""
        if tenant and alias not in tenant.aliases:  # it is refused once it has been parsed
            alias = tenant.aliases[0]
        bill.set_alias(alias)
        if self._stopping:
            raise GracefulHTTPError("The server is stopping.", HTTPStatus.SERVICE_UNAVAILABLE)
        check_sizes(fields, self._context_chars)
        check_fields(exchange.path, fields, self._defaults.under(alias))
        if fields.get("prompt") == "" and _gives_text(fields):
            return json.dumps(fields | {"prompt": [""]}).encode()  # vLLM refuses only the bare one
        return body


def _gives_text(fields: dict[str, Any]) -> bool:
    """Beside its prompt, which may then be empty."""
    keys = fields.get("vllm_xargs")
    keys = normalise(keys) if isinstance(keys, dict) else {}
    return bool(fields.get("suffix") or keys.get("suffix") or keys.get(BLANKS))


def _replaying(body: bytes, receive: Receive) -> Callable[[], Awaitable[Message]]:
    unread = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again
