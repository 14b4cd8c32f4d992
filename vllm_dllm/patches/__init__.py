"""Every place where we reach into vLLM because it has no extension point.

Each patch leaves other models alone. docs/porting.md lists them, with their tests.
"""


def apply() -> None:
    from vllm_dllm.patches import arguments, outputs, registry, requests, routes, server

    for module in (registry, arguments, requests, outputs, server, routes):
        module.apply()
