"""Compiles the direct kernel for Hopper, which needs no GPU, and says how each reaches the host's memory."""

from unittest import mock

import device_cases
import stand_in_device
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvpack._device import direct, kernel


def compile_only(table, spec, **options):
    source = triton.compiler.ASTSource(MOVE, {"table": "*i64", "SPEC": "constexpr"}, {"SPEC": spec})
    ptx = triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["ptx"]
    assert ".s16x2" not in ptx, "ptxas gets such arithmetic wrong"
    print("wide" if ("ld" if spec.walks_source else "st") + ".global.v4" in ptx else "narrow")


MOVE, fp8 = kernel.move, device_cases.FP8
# A grid without programs is the trial that compiles.
kernel.move = mock.MagicMock(
    **{"__getitem__.side_effect": lambda grid: mock.Mock() if grid[0] else compile_only}
)
direct.can_run = lambda device: True
with stand_in_device.installed():
    floats = [(torch.float16, fp8[2]), (fp8[1], torch.float16), (torch.float32, torch.bfloat16)]
    for dtypes in [*floats, (torch.int8, fp8[0]), (torch.bfloat16, torch.int8)]:
        case = device_cases.every_pattern(*dtypes)
        case.destination.layout = "vec"
        case.run((stand_in_device.to_device, stand_in_device.pin))
        case.run((stand_in_device.pin, stand_in_device.to_device), rotary="to-halves")
