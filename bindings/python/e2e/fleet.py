"""Starts, shares and stops real vLLM servers on 127.0.0.1."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import requests

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_RUNNING = 5  # each takes up to 3 GiB
START_TIMEOUT_SECONDS = 900


@dataclass(frozen=True)
class Spec:
    role: str  # "prefill" or "decode"
    dtype: str  # "bf16", "fp16" or "fp8"
    kvpack: str = "off"  # KVPACK_VLLM
    emulate: str = ""  # the stand-in's cache order: "plain", "vec" or "amx"
    block_size: int = 64
    cores: tuple[int, ...] = ()  # where its OpenMP team is bound; one unbound thread if empty
    ranks: int = 1  # tensor parallelism
    sends: str = ""  # with a host buffer, "plain" or the kvpack_send_layout
    chunk: int = 0  # the most tokens of a prompt in one step; 0 for all

    def __str__(self):
        emulated = f"-emulated-{self.emulate}" if self.emulate else ""
        emulated += f"-sends-{self.sends}" if self.sends else ""
        return f"{self.role}-{self.dtype}-{self.block_size}-tp{self.ranks}-kvpack-{self.kvpack}{emulated}"

    def arguments(self):
        transfer = {
            "kv_connector": "NixlConnector",
            "kv_role": {"prefill": "kv_producer", "decode": "kv_consumer"}[self.role],
            "kv_buffer_device": "cpu",
            "kv_connector_extra_config": {"enforce_handshake_compat": False},
        }
        if self.sends not in ("", "plain"):
            transfer["kv_connector_extra_config"]["kvpack_send_layout"] = self.sends
        return [
            f"--model={MODEL}",
            f"--dtype={'bfloat16' if self.dtype == 'bf16' else 'float16'}",
            f"--kv-cache-dtype={'fp8' if self.dtype == 'fp8' else 'auto'}",
            f"--block-size={self.block_size}",
            f"--tensor-parallel-size={self.ranks}",
            f"--kv-transfer-config={json.dumps(transfer)}",
            f"--kv-cache-memory-bytes={256 << 20}",
            *([f"--max-num-batched-tokens={self.chunk}", "--max-num-seqs=4"] if self.chunk else []),
            "--max-model-len=2048",
            "--enforce-eager",
        ]

    def environment(self):
        return {
            "KVPACK_VLLM": self.kvpack,
            "STAND_IN_LAYOUT": self.emulate,
            "STAND_IN_HOST_BUFFER": self.sends,
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, self.cores)) or "nobind",
            # Thread binding needs a worker process of its own; without one a server starts sooner.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "1" if self.cores else "0",
            "OMP_NUM_THREADS": "1",
            "OMP_WAIT_POLICY": "passive",  # so that a thread's CPU time is work, not waiting
            "VLLM_CPU_ATTN_SPLIT_KV": "0",  # so that sums do not depend on the thread count
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_LOOPBACK_IP": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "UCX_TLS": "tcp",
            "UCX_NET_DEVICES": "lo",
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
        }


class Server:
    def __init__(self, spec, directory):
        self.spec, self.directory = spec, directory
        self._declare_stand_in()
        # Bound but not listening: the kernel gives the ports to nobody else who asks for a free one.
        self._reserved = [socket.socket(), socket.socket()]
        for reservation in self._reserved:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
        port, side_channel = (reservation.getsockname()[1] for reservation in self._reserved)
        self.url = f"http://127.0.0.1:{port}"

        here = Path(__file__).parent
        paths = [directory, here, here.parent / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | spec.environment()
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles vLLM afresh
        environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        environment["STAND_IN_DIR"] = str(directory)
        environment["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(side_channel)
        command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server"]
        with (directory / "log").open("w") as log:
            self._process = subprocess.Popen(
                [*command, "--host=127.0.0.1", f"--port={port}", *spec.arguments()],
                env=environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def _declare_stand_in(self):
        """Gives the plugin an entry point that only this server sees."""
        info = self.directory / "stand_in-0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: stand_in\nVersion: 0\n")
        (info / "entry_points.txt").write_text("[vllm.general_plugins]\nstand_in = stand_in:register\n")

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def wait_until_ready(self):
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(requests.RequestException):
                if requests.get(f"{self.url}/health", timeout=30).ok:
                    return
            time.sleep(1)
        raise RuntimeError(f"{self.spec} is not serving; see {self.directory}\n{self.log[-4000:]}")

    @contextlib.contextmanager
    def switched_on(self, name):
        """Turns on one of the stand-in's switches."""
        switch = self.directory / name
        switch.touch()
        try:
            yield
        finally:
            switch.unlink()

    @contextlib.contextmanager
    def kvpack_calls(self):
        """Yields a list that, after the block, has the witness's record of each call to kvpack."""
        record, calls = self.directory / "calls", []
        record.write_text("")
        yield calls
        calls.extend(map(json.loads, record.read_text().splitlines()))

    def stop(self):
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        for reservation in self._reserved:
            reservation.close()


class Fleet:
    """Keeps the most recently used servers running."""

    def __init__(self, new_directory):
        self._new_directory = new_directory
        self._running = {}

    def __call__(self, *specs):
        """One ready server for each spec."""
        idle = [spec for spec in self._running if spec not in specs]
        while idle and len(idle) + len(specs) > MAX_RUNNING:
            self.stop(idle.pop(0))
        for spec in specs:
            server = self._running.pop(spec, None) or Server(spec, self._new_directory(str(spec)))
            self._running[spec] = server
        for spec in specs:
            self._running[spec].wait_until_ready()
        return [self._running[spec] for spec in specs]

    def stop(self, *specs):
        for spec in specs:
            if server := self._running.pop(spec, None):
                server.stop()

    def close(self):
        self.stop(*self._running)
