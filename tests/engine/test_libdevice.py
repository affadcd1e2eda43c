"""Triton kernels that call CUDA's math library, under emulation."""

import sys

from tests.processes import call

KERNELS = """
from cgcheck.engine.entry import preload
preload(emulated=True)
import torch, triton, triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda.libdevice import fast_expf
from cgcheck.engine.exceptions import raised

@triton.jit
def capped(rows):
    at = rows + tl.arange(0, 2)[:, None] * 4 + tl.arange(0, 4)[None, :]
    x = tl.load(at)
    y = libdevice.pow(2.0, libdevice.tanh(x)) + fast_expf(tl.load(rows))
    tl.store(at, tl.where(libdevice.isnan(x), 7.0, y))

@triton.jit
def bessel(rows):
    tl.store(rows, libdevice.j0(tl.load(rows)))

@triton.jit
def assembly(rows):
    tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(rows)], tl.float32, True, 1)

rows = torch.tensor([-3, -1, 0, 0.5, 1, 2, 9, torch.nan])
expected = (2 ** rows.tanh() + rows[0].exp()).nan_to_num(7)
capped[(1,)](rows)
torch.testing.assert_close(rows, expected)
for kernel in (bessel, assembly):
    try:
        kernel[(1,)](rows)
    except Exception as error:
        print(raised(error).kind, raised(error).cause)
"""


def test_common_functions_are_computed_and_the_rest_blame_no_backend(tmp_path):
    (script := tmp_path / "script.py").write_text(KERNELS)
    status, output = call([sys.executable, str(script)], tmp_path)
    assert status == 0, output
    for lacking in ("libdevice.j0", "inline assembly"):
        assert f"error a Triton kernel uses {lacking}, which cannot be emulated" in output
