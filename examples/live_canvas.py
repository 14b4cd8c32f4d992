"""Watch an answer form, against a running server. Masks are shaded, and pending tokens are dim.

python examples/live_canvas.py "A question" [POLICY] [http://127.0.0.1:8000/v1]
"""

import os
import sys
import time

from openai import OpenAI

CLEAR, DIM, PLAIN = "\033[H\033[J", "\033[2m", "\033[0m"


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


def drawn(canvas: dict) -> str:
    cells = zip(canvas["tokens"], canvas["pending"], strict=True)
    return "".join(
        "░" if token is None else DIM * pending + printable(token) + PLAIN * pending
        for token, pending in cells
    )


def watch(question: str, policy: str = "asrd", url: str = "http://127.0.0.1:8000/v1") -> None:
    client, final = OpenAI(base_url=url, api_key=os.getenv("OPENAI_API_KEY", "none")), ""
    chunks = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": question}],
        max_tokens=64,
        stream=True,
        extra_body={"vllm_xargs": {"decoding": policy, "live": True, "lookahead": 0}},
    )
    for (choice,) in (chunk.choices for chunk in chunks):
        final += printable(choice.delta.content or "")
        if canvas := getattr(choice, "canvas", None):
            print(CLEAR * sys.stdout.isatty() + final + drawn(canvas), flush=True)
            time.sleep(0.1 * sys.stdout.isatty())  # a small model is too quick to follow


if __name__ == "__main__":
    watch(*sys.argv[1:])
