import os
from functools import cache
from pathlib import Path
from unittest import mock

import pytest

from tests.support.processes import import_ahead
from tests.support.shortcuts import collect_less_garbage, take_shortcuts

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and two processes test at once
os.environ["VLLM_LOGGING_LEVEL"] = "INFO"  # the commands would lower it for later tests too
# In this process an engine starts in a second or two. The server's tests undo this.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

collect_less_garbage()
pytest.register_assert_rewrite("tests.support.engines")

# No server and no download. The engine's own tests are among them.
QUICK_FILES = """attention comparison edge engine fairness head masks matching options
policy_properties sampling_fields stored task_files worked_examples""".split()


@pytest.hookimpl(tryfirst=True)  # before -m selects, and before xdist reads the groups
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "api" in item.fixturenames)  # the last server stays to the end
    for item in items:
        file = item.path.stem.removeprefix("test_")
        if file in QUICK_FILES:
            item.add_marker("quick")
        item.add_marker(pytest.mark.xdist_group(group_of(item, file)))


def group_of(item, file):
    """A free process takes the group with the most tests that is left."""
    if item.path.parent.name != "unit" and not item.get_closest_marker("no_engine"):
        return "engine"  # so only one engine runs at a time
    if file == "compilation":
        return item.name  # these are slow, and the processes share them out at the end
    return file


def pytest_runtest_setup(item):
    prepare_process(item.get_closest_marker("xdist_group").args[0] == "engine", item.session)


@cache
def prepare_process(starts_engines, session):
    take_shortcuts()
    if not starts_engines and "PYTEST_XDIST_WORKER" in os.environ:
        os.nice(15)  # the engine's group cannot be shared out, and often needs both cores
    if starts_engines and any(item.path.parent.name == "server" for item in session.items):
        import_ahead()


@pytest.fixture(autouse=True)
def own_environment():
    """Building a config can set variables, which a later test's processes would inherit."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def small_copy(tmp_path_factory):
    """Gives the folder of a published model's small copy, with random weights."""
    from tests.support.copies import write_small_copy

    root = tmp_path_factory.mktemp("copies")

    def folder_of(name):
        return root / name if (root / name).exists() else write_small_copy(name, root / name)

    return folder_of


def downloaded(model, *other_files):
    """It takes only these files of the hub's main branch."""
    from huggingface_hub import hf_hub_download

    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    paths = [hf_hub_download(model, name) for name in (*files, *other_files)]
    return Path(paths[0]).parent


@pytest.fixture(scope="session")
def smollm():
    """The folder of a real causal model."""
    return downloaded("HuggingFaceTB/SmolLM2-135M-Instruct", "generation_config.json")


@pytest.fixture(scope="session")
def modernbert():
    return downloaded("answerdotai/ModernBERT-base")


@pytest.fixture(scope="session", params=["tiny-llada", "tiny-sdar"])
def api(request):
    """A running server on each toy. pytest groups its tests from all files, so each starts once."""
    from tests.support.servers import serving

    with serving(request.param) as running:
        yield running


@pytest.fixture(scope="module")
def baselines():
    from tests.support.baselines import baselines_on_offer

    with baselines_on_offer():
        yield


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    from tests.support.small_gemma import write_small_gemma

    return write_small_gemma(tmp_path_factory.mktemp("gemma"))
