"""Servers of several nodes. Each node is a family of processes of its own, on loopback."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from scripts.local_server import FORK_SERVER, _vllm, local_server
from tests.support import ROOT

# Set here, because Ray reads them when it is imported, which may be before a server forks.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps Ray on loopback
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


class RankProbe:
    """A worker extension, for vLLM's /collective_rpc."""

    def probe(self):
        runner = self.model_runner
        costs = runner.denoiser.lookahead.quotas.costs
        weights = [w for name, w in runner.model.named_parameters() if "w13" in name]
        return {
            "costs": [str(table.tolist()) for table in costs],
            "experts": len(weights[0]) if weights else 0,
            "parent": os.getppid(),
        }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def headless_node(model, *flags):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "node.log")
        command = ["serve", str(model), "--served-model-name=model", "--headless", *flags]
        process = FORK_SERVER.Process(target=_vllm, args=(command, log))
        process.start()
        try:
            yield
        except Exception as error:
            error.add_note(f"The headless node's log:\n{log.read_text()[-6000:]}")
            raise
        finally:
            with suppress(psutil.NoSuchProcess):
                node = psutil.Process(process.pid)
                for member in [node, *node.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            process.join()


@contextmanager
def on_two_nodes(model, *flags, second_node=(), **environment):
    """vLLM's own launch: both nodes get the same flags, and the second has no API server."""
    shared = [*flags, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    shared.append(f"--data-parallel-rpc-port={free_port()}")
    with (
        headless_node(model, *shared, "--node-rank=1", *second_node),
        local_server(model, *shared, "--api-server-count=1", **environment) as server,
    ):
        yield server


@contextmanager
def on_ray(model, *flags, **environment):
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    of_nodes = os.environ | environment
    for name in ("CUDA_VISIBLE_DEVICES", "VLLM_ENABLE_V1_MULTIPROCESSING"):  # this process's own
        of_nodes.pop(name, None)
    # vLLM tells the nodes of replicas apart by their addresses, and there is only one.
    count = "1" if "--data-parallel-backend=ray" in flags else "2"
    command, pipe = [sys.executable, "-m", "tests.support.ray_nodes", count], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=ROOT, env=of_nodes) as nodes:
        address = nodes.stdout.readline().decode().strip()
        assert address.startswith("127.0.0.1:"), address  # or vLLM would start a Ray of its own
        flags = *flags, "--distributed-executor-backend=ray", "--api-server-count=1"
        with local_server(model, *flags, RAY_ADDRESS=address, **environment) as server:
            yield server
