"""Add our route and our middleware to the API server of a diffusion model."""

import sys
from functools import wraps
from typing import Any

import vllm.plugins

from vllm_dllm.decoding.defaults import DecodingDefaults, model_defaults


class _Routes:
    """One of vLLM's endpoint plugins. It learns which model is served only in `init_state`."""

    name, required_tasks = "vllm_dllm", None

    def attach_router(self, app: Any) -> None:
        self._app = app

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        if engine_client is not None and (defaults := model_defaults(engine_client.model_config)):
            from starlette.middleware import Middleware

            from vllm_dllm.frontend.scoring.route import router
            from vllm_dllm.frontend.server.gate import Gate

            self._app.include_router(router)
            engine_client.gate = Gate(engine_client)
            _guard(self._app.user_middleware, defaults)
            # Last, so that the check of the key comes before it.
            self._app.user_middleware.append(Middleware(engine_client.gate.around))
            self._app.middleware_stack = None  # it is built again on first use
            # The event loop waits this long for a busy thread, each time that it wakes.
            sys.setswitchinterval(0.0002)


def _guard(middleware: list[Any], defaults: DecodingDefaults) -> None:
    """Put our check of keys in the place of vLLM's, or else first."""
    from starlette.middleware import Middleware
    from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

    from vllm_dllm.frontend.server.access import Access, tenants_of

    classes, tenants = [each.cls for each in middleware], tenants_of(defaults)
    if AuthenticationMiddleware in classes:
        index = classes.index(AuthenticationMiddleware)
        middleware[index] = Middleware(Access, middleware[index].kwargs["tokens"], tenants)
    elif tenants:
        middleware.insert(0, Middleware(Access, [], tenants))


def apply() -> None:
    """vLLM loads only the endpoint plugins in VLLM_PLUGINS, which switches off all that it omits.

    This relies on the loader being looked up when the app is built, and on `init_state` running
    before the first request. Delete it when a general plugin can bring an endpoint plugin.
    """
    load = vllm.plugins.load_endpoint_plugins

    @wraps(load)
    def load_with_ours(*args: Any, **kwargs: Any) -> list[Any]:
        return [*load(*args, **kwargs), _Routes()]

    vllm.plugins.load_endpoint_plugins = load_with_ours
