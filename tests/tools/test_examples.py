"""Everything in examples/ that can run on a CPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT
from vllm_dllm.checkpoints import checkpoint_path

EXAMPLES, BIN = ROOT / "examples", Path(sys.executable).parent


def output_of(*command, **environment):
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"} | environment
    ran = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-3000:] + ran.stderr[-3000:]
    return ran.stdout


def test_the_offline_example():
    model, usual = checkpoint_path("tiny-llada"), {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    usual["OMP_NUM_THREADS"] = "2"  # a fork after threads have run is the case that can hang
    printed = output_of(sys.executable, EXAMPLES / "offline.py", model, **usual)
    assert printed.count("passes: Sorted: 1, 2, 4, 5, 9, 10, 12, 13, 15, 17, 18, 21, 22, 23.") == 3


def test_the_wheel_and_an_outside_policy_run_outside_the_checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "results", "runs")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    site, policy = tmp_path / "site", source / "examples/entropy_bounded"
    install = "uv", "pip", "install", "--python", sys.executable, "--no-deps", "--target", site
    output_of(*install, source)
    installed = {path.name for path in site.iterdir() if path.is_dir() and "." not in path.name}
    assert installed == {"bin", "vllm_dllm"}
    assert (site / "vllm_dllm/tools/cli/tracing/trace.html").exists()
    toy = output_of(site / "bin/vllm-dllm", "path", "tiny-sdar", PYTHONPATH=str(site))
    assert toy.startswith(str(site))

    assert len((policy / "entropy_bounded.py").read_text().splitlines()) < 60
    output_of(*install, policy)
    script = f"""
import vllm_dllm
from vllm_dllm.tools.cli.main import main
from vllm_dllm.testing import check_policy
assert vllm_dllm.__file__.startswith({str(site)!r})
check_policy("entropy_bounded")
flags = ["--decoding-config=asrd-mask", "--decoding=wino", "--decoding=saber", "--decoding=klass"]
assert main(["eval", "tiny-sudoku", "--prompts=2", "--out={tmp_path}/all", *flags]) == 0
flags = ["--decoding=entropy_bounded", "--decoding=entropy_bounded:entropy_bound=0"]
flags += ["--decoding-config", '{{"block_length": 16}}']  # known only once the plugin is loaded
assert main(["eval", "tiny-sdar", "--prompts=8", "--out={tmp_path}", *flags]) == 0
assert main(["demo", "--prompts=2"]) == 0  # last, since it would load the plugin for eval
"""
    printed = output_of(sys.executable, "-P", "-c", script, PYTHONPATH=str(site))
    assert "| tiny-sdar  | s2d2" in printed
    usual, strict = json.loads((tmp_path / "results.json").read_bytes())["rows"]
    assert usual["accuracy"] > 0.85 and usual["tokens_per_pass"] > 2 * strict["tokens_per_pass"]
