"""Three policies in one batch, through vLLM's own `LLM`. The plugin needs no import."""

import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(sys.argv[1], additional_config={"decoding": {"decoding": "asrd"}})
    choices = [{}, {"decoding": "dico", "seeds": 6}, {"decoding": "fixed"}]
    params = [
        SamplingParams(max_tokens=64, temperature=0, extra_args={**keys, "report": True})
        for keys in choices
    ]
    question = [{"role": "user", "content": "Sort 22 15 13 1 9 10 23 21 4 5 18 12 2 17."}]
    for keys, request in zip(choices, llm.chat([question] * len(choices), params), strict=True):
        answer = request.outputs[0]
        print(keys, f"{answer.spec_decode_metrics.forward_passes} passes:", answer.text)
