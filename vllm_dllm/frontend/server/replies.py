"""What we add to vLLM's replies: reports, canvases, an alias's name, and our part of the usage."""

from typing import Any

from vllm.entrypoints.generate.generative_scoring.serving import GenerativeScoringResponse
from vllm.entrypoints.openai.chat_completion import protocol as chat
from vllm.entrypoints.openai.completion import protocol as completion
from vllm.entrypoints.openai.responses.protocol import ResponsesResponse, ResponseUsage
from vllm.entrypoints.serve.engine.protocol import CompletionTokenUsageInfo, UsageInfo

from vllm_dllm.frontend.server.exchange import Exchange
from vllm_dllm.frontend.server.live import add_canvas

REPORT_FIELD = "decoding_report"
_CHOICES = {
    chat.ChatCompletionResponseChoice,
    chat.ChatCompletionResponseStreamChoice,
    completion.CompletionResponseChoice,
    completion.CompletionResponseStreamChoice,
}
_REPLIES = {
    chat.ChatCompletionResponse,
    chat.ChatCompletionStreamResponse,
    completion.CompletionResponse,
    completion.CompletionStreamResponse,
    GenerativeScoringResponse,
    ResponsesResponse,
}
Fields = dict[str, Any]


def amend(kind: type, fields: Fields, exchange: Exchange) -> None:
    """`fields` are those from which vLLM is about to build a part of a reply, of this `kind`."""
    if kind in _CHOICES:
        add_report(fields, exchange)
        add_canvas(fields, exchange)
    elif kind in _REPLIES:
        name_the_alias(fields, exchange)
        if kind is ResponsesResponse and exchange.reports:  # it is one answer, with no choices
            fields[REPORT_FIELD] = exchange.reports[max(exchange.reports)].to_json()
    elif kind is UsageInfo:
        _count_the_suffix(fields, "prompt_tokens", exchange)
        if exchange.prediction_usage:
            details = fields.get("completion_tokens_details") or CompletionTokenUsageInfo()
            counted = details.model_copy(update=exchange.prediction_usage)
            fields["completion_tokens_details"] = counted
    elif kind is ResponseUsage:
        _count_the_suffix(fields, "input_tokens", exchange)


def add_report(choice: Fields, exchange: Exchange) -> None:
    if choice.get("finish_reason") and (report := exchange.reports.get(choice["index"])):
        choice[REPORT_FIELD] = report.to_json()


def name_the_alias(reply: Fields, exchange: Exchange) -> None:
    """vLLM would give the first served name."""
    if exchange.origin and exchange.origin.alias and reply.get("model"):
        reply["model"] = exchange.origin.alias


def _count_the_suffix(usage: Fields, name: str, exchange: Exchange) -> None:
    if exchange.suffix_length and usage.get(name):
        # A stream's running usage is of one prompt. Any other is of them all.
        lengths = exchange.prompt_lengths
        added = exchange.suffix_length * (len(lengths) if usage[name] == sum(lengths) else 1)
        usage[name] += added
        usage["total_tokens"] += added
