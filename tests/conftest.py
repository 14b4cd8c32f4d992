import os

import pytest

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
# In this process an engine starts in a second or two. The server's tests undo this.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

pytest.register_assert_rewrite("tests.engines")


@pytest.fixture(scope="session")
def small_copy(tmp_path_factory):
    """Gives the folder of a published model's small copy, with random weights."""
    from tests.copies import write_small_copy

    root = tmp_path_factory.mktemp("copies")

    def folder_of(name):
        return root / name if (root / name).exists() else write_small_copy(name, root / name)

    return folder_of
