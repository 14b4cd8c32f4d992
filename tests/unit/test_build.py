"""A build needs the two links in vllm_dllm/. test_examples.py builds a whole checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(("name", "as_text"), [("scheduler", False), ("model_executor", True)])
def test_a_build_without_a_link_fails_with_the_reason(tmp_path, name, as_text):
    for file in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / file, tmp_path)
    (tmp_path / "vllm_dllm").mkdir()
    for folder in ("model_executor", "scheduler"):
        (tmp_path / "vllm_dllm" / folder).symlink_to(ROOT / folder)
    (link := tmp_path / "vllm_dllm" / name).unlink()
    if as_text:  # as git checks a link out where it cannot make one
        link.write_text(f"../{name}")
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    ran = subprocess.run([sys.executable, "-c", build], cwd=tmp_path, capture_output=True)
    assert ran.returncode == 1
    assert f"vllm_dllm/{name} must be a symbolic link" in ran.stderr.decode()
