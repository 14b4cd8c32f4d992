"""Patches that bring a report to its answer, and then into the server's reply."""

import json
from functools import wraps
from typing import Any

from vllm.v1.engine.output_processor import RequestState

from vllm_dllm.frontend.report import Report
from vllm_dllm.frontend.server.exchange import current_exchange
from vllm_dllm.scheduler.side_channel import received_report


def apply() -> None:
    _attach_to_answers()


def patch_routes() -> None:
    """Only a server of a diffusion model calls this, so that nothing else imports the routes."""
    _amend_replies()
    _amend_streams_of_token_ids()


def _attach_to_answers() -> None:
    """vLLM sends its own record with the engine's last output, which a stop string preempts.

    This relies on every output of the engine passing through here once, after the detokenizer has
    cut the answer at a stop string. Delete it when an output has a field for a plugin.
    """
    make_request_output = RequestState.make_request_output

    @wraps(make_request_output)
    def make_with_report(
        self: RequestState,
        new_token_ids: Any,
        pooling_output: Any,
        finish_reason: Any,
        stop_reason: Any,
        kv_transfer_params: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if news := received_report(kv_transfer_params):
            self.spec_decode_metrics = self.spec_decode_metrics or Report()
            self.spec_decode_metrics.extend(news, self.detokenizer.num_output_tokens())
            kv_transfer_params = None
        usual = new_token_ids, pooling_output, finish_reason, stop_reason, kv_transfer_params
        output = make_request_output(self, *usual, *args, **kwargs)
        # vLLM hands the record to a finished answer only. A trace is read while it grows.
        if news and output is not None and finish_reason is None:
            output.outputs[0].spec_decode_metrics = self.spec_decode_metrics
        return output

    RequestState.make_request_output = make_with_report


def _amend_replies() -> None:
    """vLLM builds every choice and every usage field by field, with no hook.

    They share this base class. This relies on each being built from keywords, in a task of its
    request, after the engine's output for it was read, and on a choice's index counting the answers
    prompt by prompt. Delete it when vLLM passes a plugin's data from an answer on to its choice.
    """
    from vllm.entrypoints.serve.engine.protocol import OpenAIBaseModel

    from vllm_dllm.frontend.server.replies import amend

    initialise = OpenAIBaseModel.__init__

    @wraps(initialise)
    def initialise_amended(self: OpenAIBaseModel, /, **fields: Any) -> None:
        if exchange := current_exchange.get():
            amend(type(self), fields, exchange)
        initialise(self, **fields)

    OpenAIBaseModel.__init__ = initialise_amended


def _amend_streams_of_token_ids() -> None:
    """That route's choices take no extra field, so a report joins its chunk as that is written.

    Delete it with `_amend_replies`, or when those choices share its base class.
    """
    from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateStreamResponseBase

    from vllm_dllm.frontend.server.replies import add_report

    dump_json = GenerateStreamResponseBase.model_dump_json

    @wraps(dump_json)
    def dump_with_reports(self: Any, **options: Any) -> str:
        if not ((exchange := current_exchange.get()) and exchange.reports):
            return dump_json(self, **options)
        chunk = self.model_dump(mode="json", **options)
        for choice in chunk["choices"]:
            add_report(choice, exchange)
        return json.dumps(chunk, ensure_ascii=False, separators=(",", ":"))

    GenerateStreamResponseBase.model_dump_json = dump_with_reports
