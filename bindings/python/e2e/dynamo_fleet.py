"""A Dynamo deployment, started by the project's launch script."""

import itertools
import sys
import uuid
from pathlib import Path

import requests
from fleet import Server, model_folder
from process import Process, require_only_loopback

LAUNCH = Path(__file__).parents[3] / "scripts" / "launch-dynamo"
NAME = "smol"
# Dynamo takes no system port over 32,767, and the namespace has no other users.
PORTS = itertools.count(20000)


def common_environment(registry):
    hosts = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST", "DYN_SYSTEM_HOST")
    environment = {"PYTHON": sys.executable, "DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": str(registry)}
    return environment | dict.fromkeys(hosts, "127.0.0.1")


class Worker(Server):
    """Its `url` is that of its health and metrics."""

    def __init__(self, registry, *arguments):
        self._registry = registry
        super().__init__(*arguments, port=next(PORTS))

    def launch(self, environment):
        flags = [f"--served-model-name={NAME}", *self.spec.limits()]
        flags += ["--dtype=float16"] if self.spec.dtype == "fp16" else []  # the model's own is bf16
        environment |= {"DYN_SYSTEM_PORT": str(self.port)}
        environment |= (
            {"KVPACK_SAME_HOST": "false"} if ("kvpack_same_host", False) in self.spec.settings else {}
        )
        self.start(
            [LAUNCH, self.spec.role, model_folder(), *flags], environment | common_environment(self._registry)
        )


class Deployment:
    def __init__(self, new_directory):
        require_only_loopback(
            "Dynamo listens on every address: start it with `run dynamo`, which leaves only one"
        )
        self._new_directory, self._registry, self._workers = new_directory, new_directory("registry"), []
        self.frontend = Process(new_directory("frontend"))
        command = [LAUNCH, "frontend", f"--http-port={self.frontend.port}"]
        self.frontend.start(command, common_environment(self._registry))

    def start(self, *specs, side_channel=0):
        workers = [
            Worker(self._registry, spec, self._new_directory(str(spec)), side_channel) for spec in specs
        ]
        self._workers += workers
        for worker in workers:
            worker.wait_until_ready()
        return workers

    def stop(self, *workers):
        for worker in workers:
            worker.stop()
            self._workers.remove(worker)

    def post(self, prompt, salt=None):
        body = {"model": NAME, "prompt": prompt, "temperature": 0, "max_tokens": 8, "logprobs": 0}
        body["nvext"] = {"cache_salt": salt or uuid.uuid4().hex}
        return requests.post(f"{self.frontend.url}/v1/completions", json=body, timeout=600)

    def close(self):
        self.stop(*self._workers)
        self.frontend.stop()
