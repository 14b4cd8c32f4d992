"""Load a server of its own with mixed, dropped and invalid requests, then stop it under load."""

import argparse
import json
import sys

from scripts.load import neighbours, soak
from vllm_dllm.checkpoints import NAMES


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.load", description=__doc__)
    parser.add_argument("--model", choices=NAMES, default="tiny-sdar")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument(
        "--seed", type=int, default=0, help="each gives other requests, so a long run can be split"
    )
    parser.add_argument(
        "--fairness",
        nargs="*",
        metavar="KIND",
        help="instead, time a short request alone and beside the heaviest ones of these kinds, "
        f"or of all: {', '.join(neighbours.KINDS)}",
    )
    args = parser.parse_args()
    if args.requests < 10 or args.clients < 1:
        parser.error("it needs at least 10 requests and one client")
    if unknown := set(args.fairness or ()) - set(neighbours.KINDS):
        parser.error(f"--fairness takes {', '.join(neighbours.KINDS)}, not {min(unknown)}")
    if args.fairness is not None:
        figures, faults = neighbours.run(args.model, args.fairness or neighbours.KINDS)
    else:
        figures, faults = soak.run(args.model, args.requests, args.clients, args.seed)
    print(json.dumps(figures, indent=2))
    print(f"FAILED: {', '.join(faults)}" if faults else "Passed.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
