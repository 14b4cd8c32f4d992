"""Run the `kernels` suite of `bench`, and print its two tables."""

from dataclasses import asdict
from typing import Any

from vllm_dllm.tools.bench.gpu.published import REHEARSED, SHAPES
from vllm_dllm.tools.bench.kernels import SHAPE, count_kernels, generate_programs
from vllm_dllm.tools.bench.measure import in_own_process
from vllm_dllm.tools.rehearsal.cards import CARDS, GIB
from vllm_dllm.tools.rehearsal.footprint import Footprint, footprint_of
from vllm_dllm.tools.tables import print_table


def run_kernels() -> dict[str, Any]:
    """Returns its part of the record."""
    print(f"The policies' kernels in a pass of one greedy request, at {SHAPE}'s sizes.\n")
    counts = count_kernels(in_own_process(generate_programs, SHAPES[SHAPE]))
    print_table([{**count._asdict(), "goal": f"at most {count.goal}"} for count in counts])
    print("The head's kernels in such a pass, and the MiB set aside, on a made-up card.\n")
    footprints = [in_own_process(footprint_of, model, CARDS[model]) for model in REHEARSED]
    print_table([_shown(footprint) for footprint in footprints])
    return {
        "kernels": [count._asdict() for count in counts],
        "footprints": [asdict(footprint) for footprint in footprints],
    }


def _shown(footprint: Footprint) -> dict[str, Any]:
    card = f"{CARDS[footprint.model].memory // GIB} GiB"
    shown = {"model": footprint.model, "card": card, "head's kernels": footprint.head_kernels}
    return shown | {name.replace("_", " "): mib for name, mib in asdict(footprint.mib).items()}
