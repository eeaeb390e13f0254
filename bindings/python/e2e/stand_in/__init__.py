"""A test-only vLLM plugin: stands in for hardware that the machine lacks, and watches kvpack."""

import contextlib
import os
from pathlib import Path

FOR_GOOD = contextlib.ExitStack()


def switched_on(name):
    """Switches are files, so that a test can flip them in a running server."""
    return (Path(os.environ["STAND_IN_DIR"]) / name).exists()


def register():
    from vllm.platforms.cpu import CpuPlatform

    from . import emulation, witness

    if layout := os.environ.get("STAND_IN_LAYOUT"):
        emulation.install(layout)
    if layout == "plain":
        backend = "stand_in.emulation.GpuStyleBackend"
        CpuPlatform.get_attn_backend_cls = classmethod(lambda *_, **__: backend)

    if os.environ.get("STAND_IN_HOST_BUFFER"):
        import stand_in_device
        import stand_in_host_buffer

        FOR_GOOD.enter_context(stand_in_device.installed())
        FOR_GOOD.enter_context(stand_in_host_buffer.installed())

    if os.environ["KVPACK_VLLM"] == "off":
        stock_pack = CpuPlatform.pack_kv_cache

        def pack_kv_cache(cls, kv_cache, indices):
            if not switched_on("packing-off"):
                stock_pack(kv_cache, indices)

        CpuPlatform.pack_kv_cache = classmethod(pack_kv_cache)
    else:
        witness.watch("pack")
        witness.watch("convert")
        witness.watch_the_ledger()
    witness.time_the_worker()

    share_the_machine(CpuPlatform)


def share_the_machine(platform):
    """vLLM and NIXL each expect a machine of their own."""
    import sleepy_nixl

    sleepy_nixl.install()

    # The connector pins every server's main thread to the machine's last core, which on two cores is also
    # the only other OpenMP thread's. A bound server is still pinned, to its first core.
    cores = os.environ["VLLM_CPU_OMP_THREADS_BIND"]
    reserved = [] if cores == "nobind" else [[int(cores.split(",")[0])]]
    platform.discover_numa_topology = classmethod(lambda cls: reserved)
