"""`vllm-dllm demo`: every policy on tiny-llada and tiny-sdar."""

import argparse
import json

from vllm_dllm.checkpoints import NAMES
from vllm_dllm.checkpoints.tasks import TASKS, Problem, draw_problems
from vllm_dllm.cli.answers import Generation, Score
from vllm_dllm.cli.settings import usable_policies
from vllm_dllm.cli.tables import print_table
from vllm_dllm.offline.engine import defaults_of, running_engine


def _run_model(model: str, problems: list[Problem]) -> dict[str, Score]:
    scores, texts = {}, {}
    with running_engine(model) as llm:
        for policy in usable_policies(defaults_of(llm)):
            prompts = [problem.prompt for problem in problems]
            answers, seconds = Generation().answer(llm, prompts, {"decoding": policy})
            texts[policy] = [answer.text for answer in answers]
            right = sum(map(Problem.accepts, problems, texts[policy]))
            scores[policy] = Score.of(answers, right, seconds)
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
        for policy, score in scores.items():
            names = {"model": model, "decoding": policy}
            counts = {"forward_passes": score.forward_passes, "tokens": score.tokens}
            rows.append({**names, "accuracy": score.accuracy, **counts})
            fewer = scores["fixed"].forward_passes / score.forward_passes
            figures = {
                "accuracy": f"{score.accuracy:.1%}",
                "tokens per pass": f"{score.tokens_per_pass:.2f}",
                "fewer passes than fixed": f"{fewer:.2f}x",
            }
            table.append(names | figures)
    print(f"{len(problems)} unseen prompts a model, greedy. `fixed` is one token a step.\n")
    print_table(table)
    if args.json:
        args.json.write_text(json.dumps({"version": 1, "rows": rows}, indent=2) + "\n")
    return 0
