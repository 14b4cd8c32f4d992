"""Every place where we reach into vLLM because it has no extension point.

Each patch leaves other models alone. docs/porting.md lists them, with their tests.
"""


def apply() -> None:
    from vllm_dllm.frontend.patches import (
        arguments,
        metrics,
        registry,
        reports,
        requests,
        routes,
        server,
        weights,
    )

    engine = (registry, arguments, requests, metrics, reports, weights)
    for module in (*engine, server, routes):
        module.apply()
