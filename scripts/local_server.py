"""Start `vllm serve` on a free loopback port, and stop it again."""

import multiprocessing
import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

# Servers fork from one process that has imported vLLM, which is most of a start.
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["scripts.preload"])
START_SECONDS = 240
_HTTP = httpx.Client(trust_env=False, headers={"Connection": "close"})


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    log: Path

    def metric(self, name: str, **labels: str) -> float:
        """The sum over the series that have these labels."""
        text = _HTTP.get(f"{self.url}/metrics").text
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.pid)
        return [root, *root.children(recursive=True)]

    def is_running(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        return False

    def resident_mib(self) -> float:
        return sum(process.memory_info().rss for process in self.processes()) / 2**20


def _vllm(arguments: list[str], log: Path, **environment: str) -> None:
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.pop("VLLM_ENABLE_V1_MULTIPROCESSING", None)
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", **environment}
    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", *arguments]
    main()


def run_vllm(*arguments: str) -> None:
    """Run one of vLLM's other commands to its end."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "command.log")
        process = FORK_SERVER.Process(target=_vllm, args=(list(arguments), log))
        process.start()
        process.join(START_SECONDS)
        if process.exitcode != 0:
            process.terminate()
            raise RuntimeError(f"vllm {arguments[0]} failed:\n{log.read_text()[-6000:]}")


@contextmanager
def local_server(model: str | Path, *flags: str, **environment: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [str(model), "--host=127.0.0.1", f"--port={port}", "--served-model-name=model"]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "server.log")
        command = ["serve", *arguments, *flags]
        process = FORK_SERVER.Process(target=_vllm, args=(command, log), kwargs=environment)
        process.start()
        assert process.pid is not None
        server, deadline = (
            Server(f"http://127.0.0.1:{port}", process.pid, log),
            time.time() + START_SECONDS,
        )
        try:
            while not _is_ready(server):
                if not process.is_alive() or time.time() > deadline:
                    raise RuntimeError(f"The server did not start:\n{log.read_text()[-6000:]}")
                time.sleep(0.1)
            yield server
        except Exception as error:
            if "EngineDeadError" in (text := log.read_text()):
                first = text.rfind("\n", 0, text.find("Traceback"))
                error.add_note(f"The engine died:\n{text[first : first + 6000]}")
            raise
        finally:
            family = server.processes() if process.is_alive() else []
            process.terminate()
            process.join(30)
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()


def _is_ready(server: Server) -> bool:
    with suppress(httpx.TransportError):
        return _HTTP.get(f"{server.url}/health").is_success
    return False
