"""What an installed package must do outside the checkout."""

import platform
from importlib.metadata import version

import numpy as np

import kvpack

cache = np.arange(2 * 32 * 64, dtype=np.float32).reshape(2, 1, 32, 64)
keys = cache[1, 0, :, :32].copy()
kvpack.pack(cache, [1])
assert (cache[1].ravel()[: keys.size] == keys.T.ravel()).all()
assert kvpack.__version__ == version("kvpack")

reasons = {backend.name: backend.reason for backend in kvpack.backends()}
if platform.machine() == "aarch64":
    assert reasons["neon"] is None, reasons
else:
    # It may be unavailable on this CPU, but it must be there.
    assert "not in this build" not in (reasons["amx"] or ""), reasons
