"""`vllm-dllm demo`: every policy on tiny-llada and tiny-sdar."""

import argparse
import json
from typing import Any

from vllm_dllm.checkpoints import NAMES
from vllm_dllm.checkpoints.tasks import TASKS, Problem, draw_problems
from vllm_dllm.decoding.defaults import defaults_of
from vllm_dllm.frontend.settings import usable_policies
from vllm_dllm.tools.cli.answers import Generation, Score
from vllm_dllm.tools.engine import running_engine
from vllm_dllm.tools.tables import print_table

GUESSES = 7
# So few requests run at once that each has rows for all its guesses.
SEATS_FOR_GUESSES: dict[str, Any] = {"max_num_seqs": 16, "max_num_batched_tokens": 8192}


def _run_model(model: str, problems: list[Problem]) -> dict[str, tuple[Score, int]]:
    """For each policy: its score, and its passes with lookahead."""
    scores, texts = {}, {}
    with running_engine(model, **SEATS_FOR_GUESSES) as llm:
        for policy in usable_policies(defaults_of(llm)):
            prompts = [problem.prompt for problem in problems]
            answers, seconds = Generation().answer(llm, prompts, {"decoding": policy})
            texts[policy] = [answer.text for answer in answers]
            right = sum(map(Problem.accepts, problems, texts[policy]))
            keys = {"decoding": policy, "lookahead": GUESSES}
            early, _ = Generation().answer(llm, prompts, keys)
            scores[policy] = Score.of(answers, right, seconds), sum(a.forward_passes for a in early)
    for index, problem in enumerate(problems[: len(TASKS)]):
        print(f"{model}: {problem.prompt}")
        for policy, answered in texts.items():
            verdict = "right" if problem.accepts(answered[index]) else "wrong"
            print(f"  {policy:10} {verdict}  {answered[index]}")
        print(flush=True)
    return scores


def run(args: argparse.Namespace) -> int:
    problems = draw_problems(args.prompts, "test", args.seed)
    table, rows = [], []
    for model in NAMES:
        scores = _run_model(model, problems)
        for policy, (score, with_lookahead) in scores.items():
            names = {"model": model, "decoding": policy}
            counts = {"forward_passes": score.forward_passes, "tokens": score.tokens}
            counts["forward_passes_with_lookahead"] = with_lookahead
            rows.append({**names, "accuracy": score.value, **counts})
            fewer = scores["fixed"][0].forward_passes / score.forward_passes
            figures = {
                "accuracy": f"{score.value:.1%}",
                "tokens per pass": f"{score.tokens_per_pass:.2f}",
                "fewer passes than fixed": f"{fewer:.2f}x",
                "passes": str(score.forward_passes),
                f"with lookahead={GUESSES}": str(with_lookahead),
            }
            table.append(names | figures)
    print(f"{len(problems)} unseen prompts a model, greedy. `fixed` is one token a step.\n")
    print_table(table)
    if args.json:
        args.json.write_text(json.dumps({"version": 1, "rows": rows}, indent=2) + "\n")
    return 0
