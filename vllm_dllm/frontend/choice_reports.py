"""Put each answer's report on its choice in an HTTP reply."""

import json
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from vllm_dllm.frontend.report import Report, find_report

FIELD = "decoding_report"
_EVENT = "data: "


class ChoiceReports:
    """The reports of one HTTP request, from the end of each answer until its choice is sent."""

    def __init__(self, answers_per_prompt: int = 1) -> None:
        self._answers_per_prompt = answers_per_prompt
        self.unsent: dict[int, Report] = {}
        """By the choice's index."""
        self._prediction_usage = Counter[str]()

    def note(self, result: Any, prompt_index: int = 0) -> None:
        """`result` is a RequestOutput."""
        for answer in result.outputs:
            if answer.finish_reason is not None and (report := find_report(answer)):
                self.unsent[prompt_index * self._answers_per_prompt + answer.index] = report
                self._prediction_usage.update(report.prediction_usage)

    async def watch(
        self, results: AsyncGenerator[Any, None], prompt_index: int = 0
    ) -> AsyncGenerator[Any, None]:
        """Pass on the engine's results. With several prompts, each comes with its index."""
        async with aclosing(results):
            async for result in results:
                index, output = result if isinstance(result, tuple) else (prompt_index, result)
                self.note(output, index)
                yield result

    def add_to_reply(self, reply: Any) -> Any:
        from vllm.entrypoints.serve.engine.protocol import CompletionTokenUsageInfo

        for choice in getattr(reply, "choices", ()):  # an error has none
            if report := self.unsent.pop(choice.index, None):
                setattr(choice, FIELD, report.to_json())
        if self._prediction_usage and (usage := getattr(reply, "usage", None)):
            details = usage.completion_tokens_details or CompletionTokenUsageInfo()
            usage.completion_tokens_details = details.model_copy(update=self._prediction_usage)
        return reply

    def add_to_json(self, reply: dict[str, Any]) -> str:
        for choice in reply.get("choices", ()):
            if choice.get("finish_reason") and (report := self.unsent.pop(choice["index"], None)):
                choice[FIELD] = report.to_json()
        if self._prediction_usage and (usage := reply.get("usage")):
            details = usage.get("completion_tokens_details") or {}
            usage["completion_tokens_details"] = details | self._prediction_usage
        return json.dumps(reply, ensure_ascii=False, separators=(",", ":"))

    async def add_to_stream(self, events: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
        async with aclosing(events):
            async for event in events:
                if (self.unsent or self._prediction_usage) and event.startswith(_EVENT + "{"):
                    event = f"{_EVENT}{self.add_to_json(json.loads(event[len(_EVENT) :]))}\n\n"
                yield event
