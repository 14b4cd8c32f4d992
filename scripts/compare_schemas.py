"""Tokens per pass on the toys' `json` task: with no schema, a fitting one and a strange one."""

import json
import random
from typing import Any

import jsonschema

from vllm_dllm.checkpoints import NAMES
from vllm_dllm.checkpoints.tasks import draw_problem
from vllm_dllm.tools.engine import running_engine
from vllm_dllm.tools.tables import print_table

PROMPTS = 40
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def record(**properties: Any) -> dict[str, Any]:
    shape = {"type": "object", "properties": properties, "required": list(properties)}
    return shape | {"additionalProperties": False}


SCHEMAS = {
    "no schema": None,
    "fitting schema": record(name=TEXT, age=NUMBER, job=TEXT, city=TEXT, pet=TEXT, hobby=TEXT),
    "unseen schema": record(
        person=record(adult={"type": "boolean"}, city={"enum": ["Cairo", "Lima", "Oslo", "Rome"]}),
        verdict={"enum": ["approved", "declined"]},
    ),
}


def measure(llm: Any, prompts: list[str], keys: dict[str, Any], schema: Any) -> str:
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    params = SamplingParams(
        max_tokens=96,
        temperature=0,
        structured_outputs=schema and StructuredOutputsParams(json=schema),
        extra_args={**keys, "report": True},
    )
    answers = [request.outputs[0] for request in llm.generate(prompts, params, use_tqdm=False)]
    finished = [answer for answer in answers if answer.finish_reason == "stop"]
    for answer in finished if schema else ():
        jsonschema.validate(json.loads(answer.text), schema)
    passes = sum(answer.spec_decode_metrics.forward_passes for answer in answers)
    cut_off = f" ({len(answers) - len(finished)} cut off)" if len(finished) < len(answers) else ""
    return f"{sum(len(answer.token_ids) for answer in answers) / passes:.2f}{cut_off}"


def main() -> None:
    rng, rows = random.Random(0), []
    prompts = [draw_problem("json", "test", rng).prompt for _ in range(PROMPTS)]
    for name in NAMES:
        with running_engine(name) as llm:
            for policy in ["fixed", "threshold", "asrd", "dico"] + ["s2d2"] * (name == "tiny-sdar"):
                keys = {"decoding": policy}
                figures = {label: measure(llm, prompts, keys, s) for label, s in SCHEMAS.items()}
                rows.append({"model": name, "policy": policy, **figures})
    print_table(rows)


if __name__ == "__main__":
    main()
