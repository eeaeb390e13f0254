"""A real LMCache server, on its default port."""

import contextlib
import sys

from process import Process, require_only_loopback


@contextlib.contextmanager
def lmcache_server(directory):
    require_only_loopback("start LMCache with `run lmcache`, which leaves it only loopback")
    server = Process(directory)
    flags = ["--host=127.0.0.1", "--http-host=127.0.0.1", f"--http-port={server.port}", "--chunk-size=64"]
    flags += ["--l1-size-gb=1", "--eviction-policy=LRU", "--supported-transfer-mode=engine_driven"]
    server.start([sys.executable, "-c", "from lmcache.cli.main import main; main()", "server", *flags], {})
    try:
        server.wait_until(lambda: "Uvicorn running" in server.log, seconds=300)
        yield server
    finally:
        server.stop()
