"""Give vLLM's parser `gemma4` a grammar. It has none, so it enforces no schema or `tool_choice`.

This relies on a parser naming its grammar in `structural_tag_model`. Delete it when vLLM's does.
"""

from typing import Any

_NAME = "gemma_4"


def patch_routes() -> None:
    from vllm.tool_parsers.gemma4_engine_tool_parser import Gemma4EngineToolParser
    from vllm.tool_parsers.structural_tag_registry import register_vllm_structural_tag
    from xgrammar.builtin_structural_tag import get_gemma_4_structural_tag

    @register_vllm_structural_tag(_NAME)
    def grammar(tools: Any, builtin_tools: Any, tool_choice: Any, *_: Any) -> Any:
        # A thought stays allowed, since the model may open one even if it was not asked to think.
        return get_gemma_4_structural_tag(tools, builtin_tools, tool_choice, reasoning="auto")

    Gemma4EngineToolParser.structural_tag_model = _NAME
