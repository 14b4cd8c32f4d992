"""`scripts/port` finds each kind of change, in a copy of the installed vLLM that has some."""

import contextlib
import io
import zipfile

import pytest

from scripts.porting import uses
from scripts.porting.__main__ import install, installed_vllm, main
from scripts.porting.source import Release
from vllm_dllm.config.vllm_hooks import ALL_OVERRIDES, ALL_PATCHES

pytestmark = pytest.mark.no_engine

EDITS = {
    "v1/core/sched/scheduler.py": {
        "_clip_prefill_chunk_end": "_trim_chunk",
        "def _next_waiting_queue(self, ": "def _next_waiting_queue(self, peek, ",
        "    def get_request_counts(": "    def _grant(self): ...\n    def get_request_counts(",
        "# First, schedule the RUNNING requests.": "# Only a comment has changed.",
    },
    "v1/engine/core.py": {"def collective_rpc(": "def collective_rpc(self): ...\n    def rpc("},
    "v1/worker/gpu/dp_utils.py": {"def dispatch_cg_and_sync_dp(": "def dispatch_graph("},
    "config/compilation.py": {"CUDAGraphMode = RuntimeDefault()": "CUDAGraphMode = None"},
    "engine/arg_utils.py": {'"--enable-dbo"': '"--enable-overlap"'},
    "sampling_params.py": {"    ignore_eos: bool = False\n    ": "    top_a: int = 0\n    "},
    "entrypoints/openai/completion/api_router.py": {'"/v1/completions"': '"/v2/completions"'},
}


def edited_copy(original, copy, inside=""):
    """Links stand for all that `EDITS` leave alone."""
    copy.mkdir()
    for entry in original.iterdir():
        path = inside + entry.name
        if path in EDITS:
            text = entry.read_text()
            for old, new in EDITS[path].items():
                assert old in text, old
                text = text.replace(old, new)
            (copy / entry.name).write_text(text)
        elif entry.is_dir() and (path.startswith("entrypoints") or any(path in e for e in EDITS)):
            edited_copy(entry, copy / entry.name, f"{path}/")  # a glob does not follow links
        else:
            (copy / entry.name).symlink_to(entry)


def test_the_report_has_each_planted_change_and_no_other(tmp_path):
    edited_copy(installed_vllm(), tmp_path / "vllm")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main([str(tmp_path), "--folder", str(tmp_path)])
    sections = [section.split("\n  ") for section in printed.getvalue().split("\n\n")[1:-1]]
    report = {heading.partition(":")[0]: lines for heading, *lines in sections}
    bodies = {line.split()[0] for line in report.pop("Changed bodies")}
    scheduler, graphs = "(overridden, v1/core/sched/scheduler.py)", "v1/worker/gpu/dp_utils"
    (_, rpc) = report["Other parameters"]
    assert rpc.startswith("EngineCore.collective_rpc (patched, v1/engine/core.py): -method, ")
    assert report == {
        "Gone or renamed": [
            f"Scheduler._clip_prefill_chunk_end {scheduler}: probably now "
            "vllm.v1.core.sched.scheduler.Scheduler._trim_chunk",
            f"dispatch_cg_and_sync_dp (used, {graphs}.py): probably now "
            "vllm.v1.worker.gpu.dp_utils.dispatch_graph",
            "SamplingParams.ignore_eos (used, sampling_params.py)",
        ],
        "Other parameters": [f"Scheduler._next_waiting_queue {scheduler}: +peek", rpc],
        "New names that our subclasses already use": ["WindowScheduler._grant"],
        "Changed defaults": ["CompilationConfig.cudagraph_mode: RuntimeDefault() -> None"],
        "Flags": ["+ --enable-overlap", "- --enable-dbo"],
        "Routes": ["+ /v2/completions (post)", "- /v1/completions (post)"],
        "Fields of requests": ["+ SamplingParams.top_a", "- SamplingParams.ignore_eos"],
        "Fields of configs and messages": [],
    }
    assert bodies == {"Scheduler.schedule", "EngineCore.collective_rpc", "EngineArgs.add_cli_args"}
    diff = (tmp_path / "bodies.diff").read_text()
    assert "+            num_new_tokens = self._trim_chunk(" in diff


def test_every_hook_is_found_in_vllms_source():
    """One that it cannot find would be left out of the report."""
    release = Release(installed_vllm())
    listed = [*uses.overridden(), *uses.patched(), *map(uses.Use.at, uses.HANDED_TO_US)]
    assert len(listed) > len(ALL_OVERRIDES) + len(ALL_PATCHES)
    # These two are pydantic's, and vLLM's decorator sets a custom op's `name`.
    missing = {use.member or use.name for use in listed if not use.find(release)}
    assert missing <= {"__init__", "model_dump_json", "name"}


def test_a_release_is_installed_apart_and_without_what_it_requires(tmp_path, monkeypatch):
    info = "vllm-9.0.dist-info"
    with zipfile.ZipFile(tmp_path / "vllm-9.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("vllm/__init__.py", "NINE = 9")
        metadata = "Metadata-Version: 2.1\nName: vllm\nVersion: 9.0\nRequires-Dist: torch==9.0\n"
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    for name, value in {"OFFLINE": "1", "NO_CACHE": "1", "FIND_LINKS": str(tmp_path)}.items():
        monkeypatch.setenv(f"UV_{name}", value)
    assert (install("9.0", tmp_path) / "__init__.py").read_text() == "NINE = 9"
    assert "NINE" not in (installed_vllm() / "__init__.py").read_text()
    with pytest.raises(SystemExit, match=r"vLLM 9\.1 could not be installed"):
        main(["9.1", "--folder", str(tmp_path)])
    with pytest.raises(SystemExit, match="neither a version nor a folder"):
        main(["../latest", "--folder", str(tmp_path)])
