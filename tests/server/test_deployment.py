"""Servers that an operator has set up in other ways."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import openai
import pytest
import torch
from transformers import AutoTokenizer, Qwen2Config

from scripts.load import soak
from scripts.local_server import local_server
from tests.support import copies
from vllm_dllm.checkpoints import NAMES, checkpoint_path
from vllm_dllm.checkpoints.tasks import draw_problems


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)


@pytest.mark.parametrize("model", NAMES)
def test_a_short_load_and_a_sigterm_under_load(model):
    figures, faults = soak.run(model, requests=200, clients=32)
    assert faults == [], figures
    assert figures["outcomes"] == {"same as alone": 160, "dropped": 20, "invalid": 20}


def test_two_replicas_with_restricted_policies_then_a_graceful_stop(tmp_path):
    preset = tmp_path / "preset.json"
    preset.write_text('{"version": 1, "policies": ["dico", "fixed"], "max_steps": 100}')
    flags = [f"--decoding-config={preset}", "--data-parallel-size=2", "--api-server-count=1"]
    flags += ["--dtype=float32", "--shutdown-timeout=30"]
    with local_server(checkpoint_path("tiny-sdar"), *flags) as server:

        def ask(prompt, **params):
            return client_of(server).completions.create(model="model", prompt=prompt, **params)

        def on_replica(rank, prompt):
            header = {"X-data-parallel-rank": str(rank)}
            return ask(prompt, max_tokens=64, extra_headers=header).choices[0].text

        problems = draw_problems(4)
        prompts = [problem.prompt for problem in problems]
        with ThreadPoolExecutor(8) as pool:
            texts = list(pool.map(on_replica, [0] * 4 + [1] * 4, prompts * 2))
        assert texts[:4] == texts[4:] and texts[1] == problems[1].answer
        for engine in "01":
            assert server.metric("vllm:dllm_tokens_total", policy="dico", engine=engine) > 100
        with pytest.raises(openai.BadRequestError, match="Valid policies: dico, fixed"):
            ask("Sort 2 1.", extra_body={"vllm_xargs": {"decoding": "asrd"}})

        # With no max_tokens, the answer is cut to what max_steps allows.
        slow = {"ignore_eos": True, "vllm_xargs": {"decoding": "fixed", "order": "left_to_right"}}
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        stream = client_of(server).chat.completions.create(
            model="model",
            messages=[{"role": "user", "content": "Sort 1."}],
            extra_body=slow,
            **usage,
        )
        next(stream)
        os.kill(server.pid, signal.SIGTERM)
        assert list(stream)[-1].usage.total_tokens == 100


def write_scripted_model(folder, pieces):
    """A shifted model with silent layers, in which each token predicts the next of `pieces`."""
    copies.write_small_copy(copies.FAST, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, config=Qwen2Config())
    tokenizer.add_tokens(pieces)
    tokenizer.chat_template = "{{ tools | tojson if tools }}" + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    script = [copies.END_OF_TURN, *tokenizer.convert_tokens_to_ids(pieces), copies.END_OF_TEXT]
    config = json.loads((folder / "config.json").read_bytes())
    weights = {name: torch.zeros_like(w) for name, w in copies.random_weights(config).items()}
    weights["model.norm.weight"] += 1
    for index, (token, following) in enumerate(pairwise(script)):
        weights["model.embed_tokens.weight"][token, index] = 1
        weights["lm_head.weight"][following, index] = 5
    copies.write_weights(weights, folder)


def test_tool_and_reasoning_parsers_take_many_tokens_at_once(tmp_path):
    call = ['{"name": ', '"weather"', ', "arguments": ', '{"city": ', '"Oslo"', "}}"]
    thought = ["<think>", "Look", " it up.", "</think>"]
    write_scripted_model(tmp_path / "model", [*thought, "<tool_call>", *call, "</tool_call>"])
    flags = ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"]
    tool = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
    # Editing holds a block back, so that it is sent as one chunk.
    held = {"vllm_xargs": {"edit_threshold": 0.99, "sub_block": 16}, "return_token_ids": True}
    with local_server(tmp_path / "model", *flags) as server:
        for prompt in ("Oslo?", "Oslo, today?", "Oslo, in a week?"):
            ask = {"model": "model", "messages": [{"role": "user", "content": prompt}]}
            ask |= {"tools": [tool], "extra_body": held}
            message = client_of(server).chat.completions.create(**ask).choices[0].message
            assert message.reasoning == "Look it up."
            assert json.loads(message.tool_calls[0].function.arguments) == {"city": "Oslo"}

            chunks = [
                c.choices[0] for c in client_of(server).chat.completions.create(**ask, stream=True)
            ]
            calls = [call.function for c in chunks for call in c.delta.tool_calls or ()]
            assert max(len(getattr(c, "token_ids", None) or ()) for c in chunks) > 4
            assert (
                "".join(getattr(c.delta, "reasoning", None) or "" for c in chunks) == "Look it up."
            )
            assert calls[0].name == "weather" and chunks[-1].finish_reason == "tool_calls"
            assert json.loads("".join(call.arguments or "" for call in calls)) == {"city": "Oslo"}
