"""A typed answer from a diffusion model, through the OpenAI client.

Start a server first: vllm serve "$(vllm-dllm path tiny-sdar)" --served-model-name model
"""

import sys

import openai
import pydantic


class Person(pydantic.BaseModel):
    name: str
    age: int
    job: str
    city: str
    pet: str
    hobby: str


def main(url: str = "http://127.0.0.1:8000") -> Person | None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
    question = "Write as JSON: Ivy is 47, a nurse from Seoul who has a cat and likes golf."
    reply = client.chat.completions.parse(
        model="model",
        messages=[{"role": "user", "content": question}],
        response_format=Person,
        max_tokens=64,
        extra_body={"vllm_xargs": {"decoding": "asrd"}},
    )
    return reply.choices[0].message.parsed


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
