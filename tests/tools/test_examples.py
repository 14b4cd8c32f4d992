"""Everything in examples/ that can run on a CPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.processes import run_in_new_process
from vllm_dllm.checkpoints import checkpoint_path
from vllm_dllm.tools.cli.main import main

EXAMPLES, BIN = ROOT / "examples", Path(sys.executable).parent


def output_of(*command, **environment):
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"} | environment
    ran = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-3000:] + ran.stderr[-3000:]
    return ran.stdout


def test_the_offline_example(tmp_path):
    script = f"""
import contextlib, runpy, sys, torch
torch.set_num_threads(2)
torch.ones(1 << 20).sum()  # a fork after threads have run is the case that can hang
sys.argv[1:] = [{str(checkpoint_path("tiny-llada"))!r}]
with open({str(tmp_path / "printed")!r}, "w") as file, contextlib.redirect_stdout(file):
    runpy.run_path({str(EXAMPLES / "offline.py")!r}, run_name="__main__")
"""
    run_in_new_process(script, VLLM_ENABLE_V1_MULTIPROCESSING="1", OMP_NUM_THREADS="2")
    printed = (tmp_path / "printed").read_text()
    assert printed.count("passes: Sorted: 1, 2, 4, 5, 9, 10, 12, 13, 15, 17, 18, 21, 22, 23.") == 3


def files_under(package):
    walked = os.walk(package, followlinks=True)
    files = (Path(folder, name) for folder, _, names in walked for name in names)
    return {file.relative_to(package) for file in files if "__pycache__" not in file.parts}


@pytest.mark.no_engine
def test_the_wheel_and_an_outside_policy_run_outside_the_checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "results", "runs", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    site, policy = tmp_path / "site", source / "examples/baselines"
    install = "uv", "pip", "install", "--python", sys.executable, "--no-deps", "--target", site
    output_of(*install, source)
    installed = {path.name for path in site.iterdir() if path.is_dir() and "." not in path.name}
    assert installed == {"bin", "vllm_dllm"}
    assert files_under(site / "vllm_dllm") == files_under(ROOT / "vllm_dllm")
    toy = output_of(site / "bin/vllm-dllm", "path", "tiny-sdar", PYTHONPATH=str(site))
    assert toy.startswith(str(site))

    assert len((policy / "entropy_bounded.py").read_text().splitlines()) < 60
    output_of(*install, policy)
    script = f"""
import vllm_dllm
from vllm_dllm.policies.registry import loadable_policies
from vllm_dllm.testing import check_policy
assert vllm_dllm.__file__.startswith({str(site)!r})
assert loadable_policies().keys() > {{"wino", "saber", "klass"}}
check_policy("entropy_bounded")
"""
    # Numba compiles everything again for this copy, so it need not optimise.
    output_of(sys.executable, "-P", "-c", script, PYTHONPATH=str(site), NUMBA_OPT="0")


def test_eval_runs_the_baselines(tmp_path, baselines):
    flags = ["--decoding-config=asrd-mask", "--decoding=wino", "--decoding=saber"]
    flags += ["--decoding=klass", "--prompts=2", f"--out={tmp_path}/all"]
    assert main(["eval", "tiny-sudoku", *flags]) == 0
    flags = ["--decoding=entropy_bounded", "--decoding=entropy_bounded:entropy_bound=0"]
    assert main(["eval", "tiny-sdar", "--prompts=8", f"--out={tmp_path}", *flags]) == 0
    usual, strict = json.loads((tmp_path / "results.json").read_bytes())["rows"]
    assert usual["accuracy"] > 0.85 and usual["tokens_per_pass"] > 2 * strict["tokens_per_pass"]


@pytest.mark.no_engine
def test_a_command_takes_our_flags_before_anything_has_loaded_the_plugin():
    script = """
from vllm_dllm.tools.engine import parse_engine_flags
print(parse_engine_flags(["--decoding-config", '{"block_length": 16}']))
"""
    assert "{'decoding': {'block_length': 16}}" in output_of(sys.executable, "-c", script)


@pytest.mark.no_engine
def test_the_heads_benchmark_prints_a_row_for_each_kind_of_sampling(monkeypatch, capsys):
    from vllm_dllm.bench import head

    monkeypatch.setattr(head, "ROWS", {"cpu": 2, "cuda": 2})
    head.main()
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines()[4:] if line]
    assert [row[0].strip() for row in rows] == list(head.SAMPLING)
    assert float(rows[0][2]) == 1 and all(float(row[3]) > 0 for row in rows)


@pytest.mark.no_engine
def test_importing_the_harness_module_registers_our_type():
    from lm_eval.api.registry import get_model

    from vllm_dllm.scoring.harness import DiffusionLM

    assert get_model("vllm-dllm") is DiffusionLM
