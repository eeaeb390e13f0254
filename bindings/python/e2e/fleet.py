"""Starts, shares and stops real vLLM servers on 127.0.0.1."""

import contextlib
import json
import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub
import models
from process import Process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_DTYPES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp8": "float16",
    "fp32": "float32",
    "bf16-fp8": "bfloat16",
}
# The interpreter of a GPU build of vLLM, if the run has a real GPU.
GPU_PYTHON = os.environ.get("KVPACK_GPU_PYTHON")
STORED_FILES = tempfile.TemporaryDirectory()
STORES = {
    "files": ("ExampleConnector", {"shared_storage_path": STORED_FILES.name}),
    "lmcache": ("LMCacheMPConnector", {"lmcache.mp.host": "tcp://127.0.0.1"}),
}
CONTAINER = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
CONTAINER += ["sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh"]
MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
MAX_RUNNING = max(5, MEMORY // (4 << 30)) if GPU_PYTHON else 5


def model_folder():
    return huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@dataclass(frozen=True)
class Spec:
    role: str  # "prefill" or "decode"
    dtype: str  # of the cache, as in MODEL_DTYPES
    kvpack: str = "on"  # KVPACK_VLLM
    emulate: str = ""  # the stand-in's cache order: "plain", "vec" or "amx"
    block_size: int = 64  # 0 for vLLM's default
    cores: tuple[int, ...] = ()  # where its OpenMP team is bound; one unbound thread if empty
    ranks: int = 1  # tensor parallelism
    sends: str = ""  # with a host buffer, "plain" or the kvpack_send_layout
    chunk: int = 0  # the most tokens of a prompt in one step; 0 for all
    model: str = MODEL  # or the name of one of `models`
    max_tokens: int = 2048
    caches_prefixes: bool = True
    settings: tuple[tuple[str, object], ...] = ()  # the connector's
    flags: tuple[str, ...] = ()  # further ones of vLLM's
    variables: tuple[tuple[str, str], ...] = ()  # further ones of the environment
    lease: int = 30  # kv_lease_duration
    cache_mib: int = 256
    device: str = "cpu"  # or "cuda", for a real GPU
    buffer: str = "cpu"  # kv_buffer_device
    sees_gpu: bool = False  # whether a CPU server's UCX may use CUDA
    connector: str = "NixlConnector"  # or "" for a store alone, or for none
    store: str = ""  # one of STORES
    store_layout: str = "plain"
    attention: str = "on"  # KVPACK_VLLM_ATTENTION, which the stand-in also obeys in a stock decoder
    is_eager: bool = True
    is_contained: bool = False  # in the namespaces of `docker run --ipc=host --network=host`
    is_timed: bool = False  # it then keeps the threads and the cores that it would have on a host of its own

    def __str__(self):
        emulated = f"-emulated-{self.emulate}" if self.emulate else ""
        emulated += f"-sends-{self.sends}" if self.sends else ""
        emulated += f"-{self.store}-{self.store_layout}" if self.store else ""
        kind = f"{self.device}-{self.role}-{Path(self.model).name}-{self.dtype}-{self.block_size}"
        return f"{kind}-tp{self.ranks}-kvpack-{self.kvpack}{emulated}"

    def deployment(self, random_model):
        transfer = {
            "kv_connector": self.connector,
            "kv_role": {"prefill": "kv_producer", "decode": "kv_consumer"}[self.role],
            "kv_buffer_device": self.buffer,
            "kv_connector_extra_config": {"kv_lease_duration": self.lease} | dict(self.settings),
        }
        if self.kvpack == "off":  # or it would take no other kind of device
            transfer["kv_connector_extra_config"]["enforce_handshake_compat"] = False
        if self.sends not in ("", "plain"):
            transfer["kv_connector_extra_config"]["kvpack_send_layout"] = self.sends
        if self.store:
            name, keys = STORES[self.store]
            store = {"kv_connector": name, "kv_role": "kv_both"}
            store["kv_connector_extra_config"] = keys | {"kvpack_store_layout": self.store_layout}
            both = {
                "kv_connector": "MultiConnector",
                "kv_connector_extra_config": {"connectors": [transfer, store]},
            }
            transfer = store | both if self.connector else store
        is_random = self.model in models.CONFIGS
        return [
            f"--model={random_model(self.model) if is_random else self.model}",
            *(["--skip-tokenizer-init", "--mamba-ssm-cache-dtype=float32"] if is_random else []),
            f"--dtype={MODEL_DTYPES[self.dtype]}",
            f"--kv-cache-dtype={'fp8' if self.dtype.endswith('fp8') else 'auto'}",
            *([f"--block-size={self.block_size}"] if self.block_size else []),
            f"--tensor-parallel-size={self.ranks}",
            *([f"--kv-transfer-config={json.dumps(transfer)}"] if self.connector or self.store else []),
        ]

    def limits(self):
        return [
            f"--kv-cache-memory-bytes={self.cache_mib << 20}",
            *([f"--max-num-batched-tokens={self.chunk}", "--max-num-seqs=32"] if self.chunk else []),
            *(["--gpu-memory-utilization=0.05"] if self.device == "cuda" else []),
            f"--max-model-len={self.max_tokens}",
            *([] if self.caches_prefixes else ["--no-enable-prefix-caching"]),
            *(["--enforce-eager"] if self.is_eager else []),
            *self.flags,
        ]

    def environment(self):
        on_a_cpu = {
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, self.cores)) or "nobind",
            # Thread binding needs a worker process of its own; without one a server starts sooner.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "1" if self.cores else "0",
            **({} if self.sees_gpu else {"CUDA_VISIBLE_DEVICES": ""}),
        }
        among_others = {
            "OMP_NUM_THREADS": "1",
            "OMP_WAIT_POLICY": "passive",  # so that a thread's CPU time is work, not waiting
            "VLLM_CPU_ATTN_SPLIT_KV": "0",  # so that sums do not depend on the thread count
            "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",  # tuning a GDN model's kernels takes minutes
        }
        return {
            "KVPACK_VLLM": self.kvpack,
            # A prefill server's sums must be those of the stand-in for a GPU, even for one token.
            "KVPACK_VLLM_ATTENTION": self.attention if self.role == "decode" else "off",
            "STAND_IN_LAYOUT": self.emulate,
            "STAND_IN_HOST_BUFFER": self.sends,
            **(on_a_cpu if self.device == "cpu" else {}),
            **({} if self.is_timed else among_others),
            # Even an eager server compiles what ranks its logprobs, which takes half a minute.
            **({"TORCH_COMPILE_DISABLE": "1"} if GPU_PYTHON and self.is_eager else {}),
            "VLLM_SSM_CONV_STATE_LAYOUT": "DS",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_LOOPBACK_IP": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "UCX_TLS": os.environ.get("UCX_TLS", "tcp,cuda_copy" if GPU_PYTHON else "tcp"),
            "UCX_NET_DEVICES": "lo",
            "VLLM_SERVER_DEV_MODE": "1",  # for updates of the weights
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            **dict(self.variables),
        }


def through_nixl(spec):
    return replace(spec, settings=(*spec.settings, ("kvpack_same_host", False)))


def on_a_gpu(dtype, kvpack="on", sends="plain", **options):
    """A prefill server on the real GPU or, to rehearse without one, on the stand-in."""
    where = {"device": "cuda"} if GPU_PYTHON else {"emulate": "plain"}
    return Spec("prefill", dtype, kvpack, sends=sends, **where, **options)


class Server(Process):
    def __init__(self, spec, directory, side_channel=0, port=0, random_model=None):
        super().__init__(directory, port)
        self.spec, self.side_channel, self._random_model = spec, self.reserve_port(side_channel), random_model
        if spec.emulate or not spec.is_timed:
            self.declare("stand_in", entry_points="[vllm.general_plugins]\nstand_in = stand_in:register\n")
        here = Path(__file__).parent
        paths = [directory, here, here.parent / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = spec.environment() | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "STAND_IN_DIR": str(directory),
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(self.side_channel),
        }
        self.launch(environment)

    def launch(self, environment):
        python = GPU_PYTHON if self.spec.device == "cuda" else sys.executable
        command = [python, "-m", "vllm.entrypoints.openai.api_server", "--host=127.0.0.1"]
        flags = [f"--port={self.port}", *self.spec.deployment(self._random_model), *self.spec.limits()]
        self.start([*CONTAINER * self.spec.is_contained, *command, *flags], environment)

    def declare(self, package, version="0", entry_points=""):
        """Makes a package count as installed, for this server only."""
        info = self.directory / f"{package}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")
        (info / "entry_points.txt").write_text(entry_points)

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
    def witnessed(self, name):
        """Yields a list that, after the block, has the witness's records of that name."""
        records = []
        with self.switched_on(name):
            yield records
            records.extend(map(json.loads, (self.directory / name).read_text().splitlines()))


class Fleet:
    """Keeps the most recently used servers running."""

    def __init__(self, new_directory):
        self._new_directory = new_directory
        self._running, self._models = {}, {}

    def __call__(self, *specs):
        """One ready server for each spec."""
        self.start(*specs)
        for spec in specs:
            self._running[spec].wait_until_ready()
        return [self._running[spec] for spec in specs]

    def start(self, *specs):
        idle = [spec for spec in self._running if spec not in specs]
        while idle and len(idle) + len(specs) > MAX_RUNNING:
            self.stop(idle.pop(0))
        for spec in specs:
            self._running[spec] = self._running.pop(spec, None) or Server(
                spec, self._new_directory(str(spec)), random_model=self.folder_of
            )

    def folder_of(self, name):
        if name not in self._models:
            self._models[name] = self._new_directory(name)
            models.save(name, self._models[name])
        return self._models[name]

    def stop(self, *specs):
        servers = [self._running.pop(spec) for spec in specs if spec in self._running]
        with ThreadPoolExecutor(MAX_RUNNING) as pool:
            list(pool.map(Server.stop, servers))

    def __enter__(self):
        # Servers have sessions of their own, so they must be stopped however this run ends.
        for ending in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(ending, signal.default_int_handler)
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.stop(*self._running)
