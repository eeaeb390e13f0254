"""A test-only vLLM plugin: stands in for hardware that the machine lacks, and watches kvpack."""

import contextlib
import os
from pathlib import Path

FOR_GOOD = contextlib.ExitStack()


def switched_on(name):
    """Switches are files, so that a test can flip them in a running server."""
    return (Path(os.environ["STAND_IN_DIR"]) / name).exists()


def register():
    import sleepy_nixl
    from vllm.platforms import current_platform

    sleepy_nixl.install()
    if current_platform.is_cpu():  # a real GPU's server is otherwise left as it is
        register_on_a_cpu()
    if os.environ.get("KVPACK_VLLM") != "off":
        from kvpack.vllm.nixl import saver

        saver._LEAST_BYTES = 1  # so that these small models too are saved while they compute
        skip_conversions_on_request()


def register_on_a_cpu():
    import torch
    from vllm.platforms.cpu import CpuPlatform

    from kvpack.vllm import settings, startup

    from . import emulation, witness

    torch.cpu._init_amx()  # vLLM leaves asking Linux to oneDNN, which ops that were built here lack
    if layout := os.environ.get("STAND_IN_LAYOUT"):
        emulation.install(layout)
    if layout == "plain":
        backend = "stand_in.emulation.GpuStyleBackend"
        CpuPlatform.get_attn_backend_cls = classmethod(lambda *_, **__: backend)
        emulation.hold_gdn_state_as_a_gpu_does()

    if os.environ.get("STAND_IN_HOST_BUFFER"):
        import stand_in_device
        import stand_in_host_buffer

        FOR_GOOD.enter_context(stand_in_device.installed())
        FOR_GOOD.enter_context(stand_in_host_buffer.installed())

    if os.environ.get("KVPACK_VLLM") == "off":
        stock_pack = CpuPlatform.pack_kv_cache

        def pack_kv_cache(cls, kv_cache, indices):
            if not switched_on("packing-off"):
                stock_pack(kv_cache, indices)

        CpuPlatform.pack_kv_cache = classmethod(pack_kv_cache)
        if settings.wants_attention():  # so that a comparison with a stock decoder can be exact
            startup.register_attention()
    else:
        witness.watch("convert")
        witness.watch_the_ledger()

    # The connector pins every server's main thread to the machine's last core, which on two cores is also
    # the only other OpenMP thread's. A bound server is still pinned, to its first core.
    cores = os.environ["VLLM_CPU_OMP_THREADS_BIND"]
    reserved = [] if cores == "nobind" else [[int(cores.split(",")[0])]]
    CpuPlatform.discover_numa_topology = classmethod(lambda cls: reserved)


def skip_conversions_on_request():
    """Shows what a wrong cache would answer."""
    from kvpack.vllm.convert import Move

    def run(move, *blocks, **request):
        is_skipped = switched_on("skip-attention" if "num_tokens" in request else "skip-state")
        return 0 if is_skipped else stock(move, *blocks, **request)

    stock, Move.__call__ = Move.__call__, run
