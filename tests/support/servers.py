"""The server that tests share through the `api` fixture. Leave it as you found it."""

import json
from contextlib import contextmanager

import httpx
import openai

from scripts.local_server import local_server
from vllm_dllm.checkpoints import checkpoint_path
from vllm_dllm.checkpoints.tasks import draw_problems

ARITHMETIC, SORT, RECORD, SHUFFLE = draw_problems(4)
CONTEXT = 256
ALIASES = {
    "careful": {
        "decoding": "fixed",
        "order": "left_to_right",
        "application_keys": "user_id",
        "lookahead": 0,
    },
    "quick": {"decoding": "threshold", "max_rows": 3000, "policies": ["threshold", "fixed"]},
    "cut": {
        "decoding": "threshold",
        "max_rows": 3000,
        "clamp_max_tokens": True,
        "max_grammar_seconds": 0.1,
    },
}
POLICIES = {
    "tiny-llada": ["fixed", "threshold", "asrd", "dico"],
    "tiny-sdar": ["fixed", "threshold", "asrd", "dico", "s2d2"],
}


class Api:
    def __init__(self, name, server):
        self.name, self.server, self.policies = name, server, POLICIES[name]
        self.client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)
        headers = {"Content-Type": "application/json"}
        self.http = httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=120)

    def post(self, path, body, **kwargs):
        """Unlike a client library, this also sends NaN and broken text."""
        return self.http.post(path, content=json.dumps(body), **kwargs)

    def complete(self, prompt=SORT.prompt, xargs=None, extra=None, **params):
        body = {"vllm_xargs": xargs or {}, **(extra or {})}
        params.setdefault("max_tokens", 64)
        return self.client.completions.create(
            model="model", prompt=prompt, extra_body=body, **params
        )

    def chat(self, prompt=SORT.prompt, xargs=None, extra=None, **params):
        return self.client.chat.completions.create(
            model="model",
            messages=[{"role": "user", "content": prompt}],
            extra_body={"vllm_xargs": xargs or {}, **(extra or {})},
            **params,
        )

    def text(self, *args, **kwargs):
        return self.complete(*args, **kwargs).choices[0].text

    def report(self, *args, xargs=None, **kwargs):
        reply = self.complete(
            *args, xargs={"lookahead": 0, **(xargs or {}), "report": True}, **kwargs
        )
        return reply.metrics["speculative_decoding"]


@contextmanager
def serving(name):
    keys = {"window": 3, "max_steps": 3000, "application_keys": ["trace_id"], "aliases": ALIASES}
    flags = ["--decoding", "ASRD", "--decoding-config", json.dumps(keys), "--enable-scale-out"]
    flags += ["--dtype=float32", f"--max-model-len={CONTEXT}", "--scheduling-policy=priority"]
    flags += ["--max-num-seqs=8", "--enable-prompt-tokens-details"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    flags += ["--enable-lora"] if name == "tiny-llada" else []
    routes = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with local_server(checkpoint_path(name), *flags, **routes) as server:
        api = Api(name, server)
        with api.http:
            yield api
