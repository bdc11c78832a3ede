"""Compiles the small kernels of these tests with NVRTC, and runs them."""

import re
import struct
from pathlib import Path

import numpy as np

from jax_attn._backends.cuda import nvrtc
from support.ptx_simulator import launch

KERNELS = Path(__file__).parent / "kernels"


def run(source, *arrays, arch="sm_80", blocks=1, threads=32, shared_bytes=0, extra=b"", **options):
    """Runs the source's `probe`, whose parameters are the arrays' addresses and then the bytes of `extra`."""
    return launch(
        nvrtc.compile_kernel(source, "probe", arch).ptx,
        "probe",
        grid=(blocks, 1, 1),
        block=(threads, 1, 1),
        shared_bytes=shared_bytes,
        parameters=b"".join(struct.pack("Q", array.ctypes.data) for array in arrays) + extra,
        memory=arrays,
        **options,
    )


def run_body(body, data=None, **options):
    """Runs statements that see `int* data`, `int shared[]` and `int t`, the thread's index."""
    source = f"""extern __shared__ __align__(1024) int shared[];
        extern "C" __global__ void probe(int* data) {{ const int t = threadIdx.x; {body} }}"""
    return run(source, np.zeros(64, np.int32) if data is None else data, **options)


class Faulty:
    """A file in kernels/ that takes, as its last parameter, which of the faults in its `enum Bug` to commit."""

    def __init__(self, name):
        self.source = (KERNELS / name).read_text()
        self.bugs = re.findall(r"\bk([A-Z]\w*)", re.search(r"enum Bug \{(.*?)\}", self.source, re.DOTALL)[1])

    def code(self, bug):
        return struct.pack("i", self.bugs.index(bug))
