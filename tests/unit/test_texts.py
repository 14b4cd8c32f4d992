"""The index of a prompt and of a prediction finds what a scan of every place would."""

import random

import pytest
import torch

from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.model_executor.step import texts
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.tables import RequestTables
from vllm_dllm.scheduler.limits import AHEAD, EXPECTED_MATCH, PROMPT_MATCH
from vllm_dllm.testing.simulator import made_up_model

CONTEXT, ANSWER, LONGEST = 256, 70, 32
EXACT = {"decoding": "s2d2", "causal_cache": True}


def scan(text, answer, from_the_start):
    """The longest match, then the place nearest the answer's length, then the earliest."""

    def matched(place):
        if from_the_start and place <= LONGEST and text[:place] == answer:
            return LONGEST
        pairs = list(zip(text[:place][::-1], answer[::-1][:LONGEST], strict=False))
        return next((count for count, (a, b) in enumerate(pairs) if a != b), len(pairs))

    ranked = [(-matched(place), abs(place - len(answer)), place) for place in range(len(text))]
    length, _, place = min(ranked, default=(0, 0, 0))
    return place, -length


def scanned_continuation(prompt, prediction, answer):
    place, matched = scan(prediction, answer, True)
    if matched >= EXPECTED_MATCH:
        return prediction[place : place + min(4 * matched, AHEAD) + 1]
    place, matched = scan(prompt, answer, False)
    return prompt[place : place + 2 * matched + 1] if matched >= PROMPT_MATCH else []


def copied_from(rng, sources, vocabulary):
    """Stretches of the texts, some from their start, with a stray token between them."""
    answer = []
    while len(answer) < ANSWER:
        source = rng.choice(sources)
        answer += source[rng.choice([0, rng.randint(0, len(source))]) :][: rng.randint(0, 45)]
        answer.append(rng.randrange(vocabulary))
    return answer[:ANSWER]


@pytest.mark.parametrize("vocabulary", [1, 2, 5, 200_000])
def test_the_index_matches_as_a_scan_does_in_a_used_slot_and_after_preemption(vocabulary):
    rng, slots = random.Random(vocabulary), Slots(2, torch.device("cpu"))
    defaults = DecodingDefaults(made_up_model(False, False), EXACT | {"block_length": 4})
    values, tables, found = defaults.resolve(EXACT), RequestTables.create(slots, CONTEXT, 4, 8), 0
    for _ in range(16):
        prompt = rng.choices(range(vocabulary), k=rng.choice([1, 4, 5, 30, 90]))
        prediction = rng.choices(range(vocabulary), k=rng.choice([0, 0, 1, 2, 3, 40, 80]))
        answer = copied_from(rng, [prompt, prediction], vocabulary)
        layout = defaults.layout(values, len(prompt), ANSWER, CONTEXT)
        slot, _ = slots.take("a")
        tables.add(slot, defaults.params(values, layout, prediction), 0, [], [])
        tables.start_from(slot, 0, prompt)
        for length in range(ANSWER):
            known = len(prompt) + length
            if length == ANSWER // 2:  # it resumes in the other slot
                slots.suspend("a")
                slots.take("b")
                slot, _ = slots.take("a")
                slots.release("b")
                tables.start_from(slot, 0, prompt + answer[:length])
            expected = scanned_continuation(prompt, prediction, answer[:length])
            assert (
                texts.continuation(tables, slot, tables.history[slot, :known]).tolist() == expected
            )
            tables.history[slot, known] = answer[length]
            found += bool(expected)
        slots.release("a")
    assert found > 100
