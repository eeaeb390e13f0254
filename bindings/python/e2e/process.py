"""A server process on 127.0.0.1, with its log."""

import contextlib
import os
import signal
import socket
import subprocess
import time

import requests
from prometheus_client.parser import text_string_to_metric_families

START_TIMEOUT_SECONDS = 900


def require_only_loopback(remedy):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError(remedy)


class Process:
    def __init__(self, directory, port=0):
        self.directory, self._reserved = directory, []
        self.port = self.reserve_port(port)
        self.url = f"http://127.0.0.1:{self.port}"

    def reserve_port(self, port=0):
        """Bound but not listening: the kernel gives the port to nobody else who asks for a free one."""
        reservation = socket.socket()
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", port))
        self._reserved.append(reservation)
        return reservation.getsockname()[1]

    def start(self, command, environment):
        environment = os.environ | environment
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles vLLM afresh
        with (self.directory / "log").open("w") as log:
            self._process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
            )

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def wait_until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(requests.RequestException):
                if condition():
                    return
            time.sleep(0.5)
        raise RuntimeError(f"waited in vain; see {self.directory}\n{self.log[-4000:]}")

    def wait_until_ready(self):
        self.wait_until(lambda: requests.get(f"{self.url}/health", timeout=30).ok, START_TIMEOUT_SECONDS)

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        families = text_string_to_metric_families(requests.get(f"{self.url}/metrics", timeout=30).text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        )

    def wait_for_metric(self, value, name, **labels):
        self.wait_until(lambda: self.metric(name, **labels) == value)

    @contextlib.contextmanager
    def paused(self):
        os.killpg(self._process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self._process.pid, signal.SIGCONT)

    def stop(self, at_once=False):
        if not self._reserved:  # stopped already, and its id may be another's by now
            return
        if not at_once:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        while self._reserved:
            self._reserved.pop().close()
