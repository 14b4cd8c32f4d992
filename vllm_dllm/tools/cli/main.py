"""Parse the command line. A command's module is imported only when it runs."""

import argparse
import io
import math
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from vllm_dllm.checkpoints import ALL_NAMES, checkpoint_path
from vllm_dllm.tools.bench.gpu.published import SHAPES
from vllm_dllm.tools.cli.engine_flags import check_engine_flags

SETTING_HELP = (
    "a policy with options, as asrd or asrd:window=3,probe=0.1, FILE.py:Class, a bundled "
    "preset's name, or a preset's JSON file; repeat it to compare several (default: every policy "
    "that the model takes)"
)


def _within(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not low <= (value := kind(text)) <= high:
            limit = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {limit}, not {text}")
        return value

    return number


def _output_file(text: str) -> Path:
    """Checked now, so that a long run does not end in an error."""
    path = Path(text).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} must be a file in a folder that exists")
    return path


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _not_empty(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def _share(text: str) -> float:
    if not 0 < (share := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most 1, such as 0.4, not {text}")
    return share


class _Range(argparse.Action):
    def __call__(self, parser: Any, args: Any, values: Any, flag: str | None = None) -> None:
        if not -math.inf < values[0] < values[1] < math.inf:
            raise argparse.ArgumentError(self, "must be a number, and then a higher one")
        setattr(args, self.dest, values)


COUNT = _within(int, 1)


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any other flag goes to vLLM: --dtype, --max-model-len, --decoding-config, ..."
    parser.add_argument("model", help=f"a hub name, a folder, or {' or '.join(ALL_NAMES)}")


def _add_generation(parser: argparse.ArgumentParser) -> None:
    _add_model(parser)
    parser.add_argument("--max-tokens", type=COUNT, help="default: 64 if bundled, else 256")
    parser.add_argument("--temperature", type=_within(float, 0, 2), default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-chat", action="store_true", help="do not apply the chat template")


def _add_task(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lora", type=_path, metavar="DIR", help="a LoRA adapter to answer with")
    parser.add_argument(
        "--stop",
        action="append",
        type=_not_empty,
        metavar="TEXT",
        help="end an answer at this text; repeatable",
    )
    task = parser.add_argument_group("the task")
    task.add_argument(
        "--task",
        default="all",
        help="a JSON Lines, JSON, CSV, TSV or Parquet file, a text file for --blanks, a bundled "
        "task's name, or all (the default), which is the bundled model's own tasks",
    )
    task.add_argument("--prompts", type=COUNT, help="default: 500, or the whole file")
    task.add_argument(
        "--prompt-field", metavar="NAME", help="default: prompt, question, problem or messages"
    )
    task.add_argument("--answer-field", metavar="NAME", help="default: answer")
    task.add_argument("--template", help="makes each prompt, as in 'Question: {{prompt}}'")
    task.add_argument("--system", metavar="TEXT", help="a system message")
    task.add_argument(
        "--shots", type=_within(int, 0), default=0, help="solved examples before each prompt"
    )
    task.add_argument(
        "--shots-from", type=_path, metavar="FILE", help="default: the task's first rows"
    )
    task.add_argument(
        "--match",
        default="exact",
        metavar="HOW",
        help="exact (the default), contains, number, math, regex:PATTERN, or a Python file that "
        "defines score(text, row)",
    )
    task.add_argument(
        "--show", type=_within(int, 0), default=3, metavar="N", help="judged answers to print"
    )
    text = parser.add_argument_group("open text")
    text.add_argument(
        "--blanks",
        type=_share,
        metavar="SHARE",
        help="cut the task's text into passages, and blank this share of their tokens",
    )
    text.add_argument("--passage-tokens", type=_within(int, 2), metavar="N", help="default: 64")
    text.add_argument(
        "--judge",
        type=_not_empty,
        metavar="MODEL",
        help="score answers by this causal model's likelihood; a hub name or a folder",
    )
    text.add_argument(
        "--judge-dtype", choices=("float32", "bfloat16", "float16"), default="float32"
    )


def _add_figure(parser: argparse.ArgumentParser) -> None:
    figure = parser.add_argument_group("the figure and the LaTeX table")
    figure.add_argument(
        "--name",
        action="append",
        nargs=2,
        default=[],
        metavar=("SETTING", "NAME"),
        help="what to call a policy or a setting; repeatable",
    )
    figure.add_argument("--title", metavar="TEXT", help="the figure's, which may be empty")
    for axis, what in {
        "y": "the accuracy in percent, or a judge's nats",
        "x": "tokens per pass",
        "time": "tokens per second",
    }.items():
        figure.add_argument(
            f"--{axis}-range",
            action=_Range,
            nargs=2,
            type=float,
            metavar=("LOW", "HIGH"),
            help=what,
        )


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-dllm", description="Diffusion language models and their decoders, in vLLM."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, module: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(module=module, parser=added)
        return added

    command("path", "Print a bundled checkpoint's folder.", "").add_argument(
        "name", choices=ALL_NAMES
    )

    demo = command("demo", "Run each policy on the bundled models.", "cli.demo")
    demo.add_argument("--prompts", type=COUNT, default=40, help="for each model")
    demo.add_argument("--seed", type=int, default=0)
    demo.add_argument("--json", type=_output_file, metavar="FILE")

    check = command("check", "Test the fast paths, and the engine against other code.", "cli.check")
    _add_model(check)
    check.add_argument(
        "--own-transformers",
        metavar="VERSION",
        help="the release of transformers that is downloaded to run that code on",
    )

    bench = command("bench", "Measure speed beside other ways to run a model.", "cli.bench")
    bench.add_argument("suites", nargs="*", metavar="SUITE", help="default: all of them")
    bench.add_argument("--layers", type=COUNT, help="default: 24, and as published in gpu")
    bench.add_argument(
        "--shape", action="append", choices=SHAPES, help="of the suite gpu (default: all of them)"
    )
    bench.add_argument("--json", type=_output_file, metavar="FILE")

    evaluate = command("eval", "Compare policies on a task.", "cli.evaluate")
    _add_generation(evaluate)
    _add_task(evaluate)
    evaluate.add_argument("--decoding", action="append", metavar="SETTING", help=SETTING_HELP)
    evaluate.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="SETTINGS",
        help="a policy with several values of its options, as asrd:threshold=0.5,0.7,0.9; "
        "repeatable, and it adds the curve of threshold as a baseline",
    )
    evaluate.add_argument(
        "--mean",
        action="append",
        default=[],
        metavar="SETTINGS",
        help="as --sweep, and gives these settings' mean gain over that curve; repeatable",
    )
    baseline = evaluate.add_mutually_exclusive_group()
    baseline.add_argument(
        "--baseline",
        action="append",
        default=[],
        metavar="SETTINGS",
        help="a setting or a sweep to measure gains against, in place of that curve; repeatable",
    )
    baseline.add_argument("--no-baseline", action="store_true", help="leave that curve out")
    evaluate.add_argument("--seeds", type=COUNT, default=1, help="sampled answers to each prompt")
    evaluate.add_argument(
        "--split", choices=("tune", "test"), help="of a bundled task (default: test)"
    )
    evaluate.add_argument("--out", type=_path, required=True, metavar="DIR")
    _add_figure(evaluate)

    tune = command("tune", "Find the fastest setting within a loss of quality.", "cli.tune")
    _add_generation(tune)
    _add_task(tune)
    tune.add_argument(
        "--policy",
        action="append",
        help="search only this one, with any ranges or values of your own, as "
        "asrd:threshold=0.5..0.9,window=2,4; repeatable",
    )
    tune.add_argument(
        "--max-loss",
        type=_within(float, 0, 100),
        metavar="LOSS",
        help="in points, or in a judge's nats (default: 1, or 0.05 in nats per token)",
    )
    tune.add_argument("--trials", type=COUNT, default=30)
    tune.add_argument("--out", type=_output_file, default=Path("preset.json"), metavar="FILE")

    command("lm-eval", "Run lm-evaluation-harness, with likelihoods on every family.", "")

    trace = command("trace", "Watch the engine denoise one prompt.", "cli.trace")
    _add_generation(trace)
    trace.add_argument("prompt")
    trace.add_argument("--decoding", action="append", metavar="SETTING", help=SETTING_HELP)
    trace.add_argument("--html", type=_output_file, metavar="FILE", help="also write a page")
    trace.add_argument("--delay", type=_within(float, 0, 60), default=0.15, metavar="SECONDS")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "lm-eval":  # all its flags are the harness's, --help too
        return import_module("vllm_dllm.tools.cli.harness").run_harness(argv[1:])
    parser = build_parser()
    args, others = parser.parse_known_args(argv)
    if others and "model" not in args:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    if args.command == "path":
        print(checkpoint_path(args.name))
        return 0
    args.engine_flags = others
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    try:
        check_engine_flags(others, args.parser.format_usage())
        return import_module(f"vllm_dllm.tools.{args.module}").run(args)
    except (ValueError, OSError, argparse.ArgumentTypeError) as error:
        print(f"vllm-dllm {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
