"""No sampling parameter is ignored without a word."""

import numpy as np
import pytest
from vllm import LLM, SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.sampling_params import BeamSearchParams

from tests.engine.test_startup import config_of
from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.frontend.origin import Origin
from vllm_dllm.frontend.sampling_fields import HONOURED, REFUSED, refused_fields
from vllm_dllm.frontend.server import request_fields
from vllm_dllm.testing.simulator import made_up_model


def test_every_field_of_sampling_params_is_honoured_or_refused():
    public = {name for name in SamplingParams.__struct_fields__ if not name.startswith("_")}
    assert public == HONOURED | REFUSED.keys()
    assert not HONOURED & REFUSED.keys()


@pytest.mark.parametrize("path", [path for path, model in request_fields.ROUTES.items() if model])
def test_every_field_of_a_route_is_honoured_or_refused(path):
    fields, tables = request_fields.ROUTES[path].model_fields, request_fields
    assert fields.keys() - tables.HONOURED - tables.LABELS - tables.REFUSED.keys() == set()
    defaults = DecodingDefaults(made_up_model(True, False), {"decoding": "fixed"})
    for name in fields.keys() & tables.REFUSED.keys():
        tables.check_fields(path, {name: fields[name].default}, defaults)
        with pytest.raises(ValueError, match=rf"does not take {name} \(instead"):
            tables.check_fields(path, {name: 7}, defaults)


def test_the_defaults_ask_for_nothing_and_each_refused_field_is_noticed():
    assert refused_fields(SamplingParams()) == {}
    for name, refusal in REFUSED.items():
        setattr(params := SamplingParams(), name, 0 if refusal.unset is None else 2)
        assert refused_fields(params) == {name: refusal.instead}
    params = SamplingParams()
    params.prompt_logprob_token_ids = np.zeros((2, 2), int)  # vLLM also takes an array there
    assert list(refused_fields(params)) == ["prompt_logprob_token_ids"]


def test_a_bidirectional_model_adds_prompt_logprobs_to_the_same_refusal():
    params = SamplingParams(prompt_logprobs=0, thinking_token_budget=5)
    assert list(refused_fields(params, {"echo"})) == ["thinking_token_budget"]
    assert list(refused_fields(params, {"echo"}, True)) == ["thinking_token_budget", "echo"]


def test_a_refusal_uses_the_clients_own_name():
    request = ChatCompletionRequest(messages=[], thinking_token_budget=1024, echo=False)
    origin = Origin.of_http(request, "", renamed={"thinking_token_budget": "thinking"})
    assert list(refused_fields(request, origin.sent)) == ["thinking"]
    assert "echo" not in origin.sent


def test_offline_beam_search_is_refused():
    llm = LLM.__new__(LLM)  # the refusal comes before any use of an engine
    llm.model_config = config_of("tiny-sdar").model_config
    with pytest.raises(ValueError, match=r"beam_search \(instead, sample several answers"):
        llm.beam_search([{"prompt": "Sort 2 1."}], BeamSearchParams(2, 4))
