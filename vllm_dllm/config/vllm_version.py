"""The one release of vLLM that the plugin is written against."""

SUPPORTED_VLLM = "0.36.0"


def is_supported_vllm() -> bool:
    import vllm

    return vllm.__version__.partition("+")[0] == SUPPORTED_VLLM
