"""Train a bundled checkpoint: `python -m training.train llada`. Run it again to resume."""

import argparse
from pathlib import Path

import torch

from training import sudoku, word_tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=("llada", "sdar", "sudoku"))
    parser.add_argument("--steps", type=int, help="default: the recipe's")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="the output folder")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    args.runs.mkdir(parents=True, exist_ok=True)
    out = args.runs / f"tiny-{args.name}"
    state_file = out.with_suffix(".pt")
    if args.name == "sudoku":
        sudoku.train(args.steps or sudoku.STEPS, args.seed, out, state_file)
    else:
        word_tasks.train(args.name, args.steps or word_tasks.STEPS, args.seed, out, state_file)


if __name__ == "__main__":
    main()
