"""Whether a kernel on the current CUDA device can use host memory at the host's own addresses."""

import ctypes
import functools

import torch

# The driver's numbers for a pointer's address on the device, and for the start and size of its range.
_ATTRIBUTES = (ctypes.c_int * 3)(3, 11, 12)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def covers(spans: list[tuple[int, int]]) -> bool:
    """Whether pinned or registered ranges hold every byte. torch's `is_pinned` asks only about the first."""
    torch.cuda.current_stream().query()  # gives this thread the device's context
    ask, found = _driver().cuPointerGetAttributes, (ctypes.c_size_t * 3)()
    places = (ctypes.c_void_p * 3)(*(ctypes.addressof(found) + 8 * index for index in range(3)))
    start = end = 0
    for address, stop in spans:
        while not (start <= address and stop <= end):
            address = end if start <= address < end else address
            if ask(3, _ATTRIBUTES, places, ctypes.c_void_p(address)) or found[0] != address:
                return False
            start, end = found[1], found[1] + found[2]
            if not start <= address < end:
                return False
    return True
