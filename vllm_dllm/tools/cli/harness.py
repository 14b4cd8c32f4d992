"""lm-evaluation-harness's own command line, with our model type registered and as the default."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec


def run_harness(flags: Sequence[str]) -> int:
    """The harness has no entry point through which a package could add a type."""
    if find_spec("lm_eval") is None:
        print("vllm-dllm lm-eval: install vllm-dllm[lm-eval] first.", file=sys.stderr)
        return 2
    from lm_eval.__main__ import cli_evaluate

    import vllm_dllm.scoring.harness  # noqa: F401
    from vllm_dllm.scoring.model_args import BadModelArgs

    # The user's flags come last, so they win.
    flags = flags[1:] if flags and flags[0] == "run" else flags
    usual, sys.argv = sys.argv, ["lm-eval", "run", "--model", "vllm-dllm", "--batch_size", "auto"]
    sys.argv += flags
    try:
        cli_evaluate()
    except BadModelArgs as error:
        print(f"vllm-dllm lm-eval: {error}", file=sys.stderr)
        return 2
    finally:
        sys.argv = usual
    return 0
