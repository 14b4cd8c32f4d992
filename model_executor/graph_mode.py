"""Choose the mode and sizes of the backbone's CUDA graphs, and refuse a mode that nobody chose.

vLLM fills in or lowers the mode in a dozen places, with a line of log at most. The answers would
still be right, but a pass would run Python in every layer.
"""

from vllm.config import CompilationConfig, CompilationMode, CUDAGraphMode, VllmConfig
from vllm.platforms import current_platform

_OUR_MODE = CUDAGraphMode.FULL
_GRAPH_ROWS = (4, 8, 16, *range(32, 512, 32), *range(512, 2048, 128), *range(2048, 8193, 512))


def choose(config: VllmConfig) -> None:
    """Before vLLM fills in its defaults, while a set field can only be the user's. A field counts
    as set by its type, since vLLM has changed how it marks one that is not."""
    compilation, model = config.compilation_config, config.model_config
    if model.enforce_eager or not current_platform.is_cuda_alike():
        compilation.cudagraph_mode = CUDAGraphMode.NONE
    elif not isinstance(compilation.cudagraph_mode, CUDAGraphMode):
        compilation.cudagraph_mode = _OUR_MODE if config.optimization_level else CUDAGraphMode.NONE

    # Not a field of the config, so vLLM sends it to its processes and does not hash it.
    model.chosen_graph_modes = {compilation.cudagraph_mode}
    sizes = _asked_sizes(compilation)
    if not all(sizes) or compilation.mode == CompilationMode.STOCK_TORCH_COMPILE:
        model.chosen_graph_modes.add(CUDAGraphMode.NONE)  # these are other ways to ask for that

    if not sizes and compilation.cudagraph_mode != CUDAGraphMode.NONE:
        # vLLM's sizes expect one row a request, and a window has a block of them.
        most = min(config.scheduler_config.max_num_batched_tokens, _GRAPH_ROWS[-1])
        smaller = [rows for rows in _GRAPH_ROWS if rows < most]
        compilation.prefill_cudagraph_capture_token_sizes = [*smaller, most]


def check(config: VllmConfig) -> None:
    mode, chosen = config.compilation_config.cudagraph_mode, config.model_config.chosen_graph_modes
    if mode != _OUR_MODE and mode not in chosen:
        asked = " or ".join(sorted(each.name for each in chosen))
        raise ValueError(
            f"vLLM has changed cudagraph_mode from {asked} to {mode.name}, which can make every "
            "pass of a diffusion model slower. Its log may say which setting made it. Change that "
            f"one, or accept the mode with -cc.cudagraph_mode={mode.name}."
        )


def _asked_sizes(compilation: CompilationConfig) -> list[list[int] | int]:
    """The lists of sizes, and the largest sizes, that are set."""
    fields = (
        compilation.prefill_cudagraph_capture_token_sizes,
        compilation.max_prefill_cudagraph_capture_tokens,
        compilation.cudagraph_capture_sizes,
        compilation.max_cudagraph_capture_size,
    )
    return [field for field in fields if isinstance(field, list | int)]
