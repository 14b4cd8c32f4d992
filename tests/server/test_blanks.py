"""`blanks` and `live`, through the server."""

import runpy

import pytest

from tests.server.test_reports import events_of
from tests.support import ROOT
from tests.support.servers import CONTEXT, SHUFFLE, SORT

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def ids_of(api, text):
    return api.post("/tokenize", {"prompt": text, "add_special_tokens": False}).json()["tokens"]


def with_two_blanks(api):
    """The right answer, less two of its tokens."""
    ids = ids_of(api, SORT.answer)
    texts = (ids[:4], ids[5:8], ids[9:])
    first, second, third = (api.post("/detokenize", {"tokens": t}).json()["prompt"] for t in texts)
    return [first, 1, second, 1, third], ids


def test_the_reply_is_the_whole_answer_and_fixed_text_costs_no_step(api):
    blanks, ids = with_two_blanks(api)
    keys = {"blanks": blanks, "decoding": "fixed", "report": True}
    body = {"prompt": SORT.prompt, "logprobs": 1, "vllm_xargs": keys}  # max_tokens is 16 by default
    reply = api.post(COMPLETIONS, body).json()
    (choice,) = reply["choices"]
    assert choice["text"] == SORT.answer and reply["usage"]["completion_tokens"] == len(ids) > 16
    fixed_at, logprobs = choice["decoding_report"]["fixed_at"], choice["logprobs"]["token_logprobs"]
    assert sorted([fixed_at.pop(8), fixed_at.pop(4)]) == [0, 1] and set(fixed_at) == {-1}
    assert logprobs.pop(8) < 0 and logprobs.pop(4) < 0 and set(logprobs) == {0}
    chunks = events_of(api.post(COMPLETIONS, body | {"stream": True}))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == SORT.answer


def test_one_pass_answers_several_questions_from_a_list_of_labels(api):
    labels = ids_of(api, " 3 7")
    keys = {"blanks": [1, ",", 1], "decoding": "fixed", "tokens_per_step": 9, "report": True}
    # The prompt is empty, so the answer lies in the first block of either toy.
    body = {"prompt": "", "allowed_token_ids": labels, "return_token_ids": True, "vllm_xargs": keys}
    (choice,) = api.post(COMPLETIONS, body).json()["choices"]
    assert set(choice["token_ids"][::2]) <= set(labels)
    assert choice["decoding_report"]["forward_passes"] == 1


@pytest.mark.parametrize(
    ("blanks", "beside", "named"),
    [
        (["a", -1], {}, "blanks[1] must be text, or a whole number"),
        ([2, "a", 1.5], {}, "blanks[2] must be text, or a whole number"),
        ([1, 10**15], {}, "blanks[1] goes past the context"),
        ([1, ",", CONTEXT - 4, "."], {}, "blanks[2] goes past the context"),
        ([1, "a b " * CONTEXT], {}, "blanks[1] is longer than the context"),
        ([1, [2]], {}, "blanks"),
        ([0] * 1000, {}, "blanks has 1000 items"),
        ("a _ b", {}, "blanks must be a list"),
        (["a", 0], {}, "no open position"),
        ([], {}, "no open position"),
        ([1, "<|endoftext|>", 1], {}, "blanks[1] holds the stop token"),
        ([20], {"max_tokens": 16}, "an answer of 20 tokens, and max_tokens is 16"),
        ([1, "."], {"stop": ","}, "cannot be combined with stop"),
        ([4], {"suffix": "."}, "suffix"),
        ([4], {"prediction": {"type": "content", "content": "a"}}, "combined with prediction"),
        ([4], {"structured_outputs": {"choice": ["yes"]}}, "combined with structured output"),
    ],
)
def test_bad_blanks_are_refused_by_name(api, blanks, beside, named):
    body = {"prompt": SORT.prompt, "stream": True, "vllm_xargs": {"blanks": blanks}, **beside}
    reply = api.post(COMPLETIONS, body)
    assert reply.status_code == 400 and named in reply.json()["error"]["message"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_a_live_stream_shows_each_step_and_its_text_stays_final(api, path):
    keys = {"decoding": "asrd", "threshold": 0.99, "lookahead": 0}
    body = {"max_tokens": 40, "temperature": 1, "seed": 3, "n": 2, "stream": True}
    body |= {"return_token_ids": True, "model": "model"}
    chat = [{"role": "user", "content": SHUFFLE.prompt}]
    body |= {"messages": chat} if path == CHAT else {"prompt": [SHUFFLE.prompt, SORT.prompt]}
    plain, live = (
        events_of(api.post(path, body | {"vllm_xargs": keys | own})) for own in ({}, {"live": True})
    )
    assert len({(chunk["id"], chunk["object"], chunk["model"]) for chunk in live}) == 1
    plain, live = ([c for chunk in each for c in chunk["choices"]] for each in (plain, live))
    assert not any("canvas" in choice for choice in plain)
    canvases = [choice["canvas"] for choice in live if "canvas" in choice]
    assert any(None in canvas["tokens"] for canvas in canvases)
    assert any(True in canvas["pending"] for canvas in canvases)
    for index in {choice["index"] for choice in plain}:
        own, tokens = [choice for choice in live if choice["index"] == index], []
        for choice in own:
            tokens += choice.get("token_ids") or []
            assert choice.get("canvas", {}).get("start", len(tokens)) == len(tokens)
        assert tokens == [t for c in plain if c["index"] == index for t in c.get("token_ids") or []]
        assert own[-1]["finish_reason"] and own[-1]["canvas"]["tokens"] == []


def test_steps_that_make_nothing_final_have_chunks_too(api):
    keys = {"decoding": "threshold", "edit_threshold": 0.5, "threshold": 1, "lookahead": 0}
    body = {"prompt": SORT.prompt, "max_tokens": 30, "stream": True}
    chunks = events_of(api.post(COMPLETIONS, body | {"vllm_xargs": keys | {"live": True}}))
    first = chunks[0]["choices"][0]  # editing holds a whole block back
    assert first["text"] == "" and first["canvas"]["start"] == 0 and first["canvas"]["tokens"]


def test_live_needs_a_stream_that_can_carry_it(api):
    keys = {"vllm_xargs": {"live": True}, "model": "model"}
    for path, body in (
        (COMPLETIONS, {"prompt": "a"}),
        ("/v1/responses", {"input": "a", "stream": True}),
    ):
        reply = api.post(path, body | keys)
        assert reply.status_code == 400 and "live needs a stream" in reply.text


def test_the_live_example(api, capsys):
    watch = runpy.run_path(str(ROOT / "examples/live_canvas.py"))["watch"]
    watch(SORT.prompt, "fixed", f"{api.server.url}/v1")
    frames = capsys.readouterr().out.splitlines()
    assert "░" in frames[0] and frames[-1] == SORT.answer
