"""Small kernels and plans that the run-time layer's tests share."""

import numpy as np

from jax_attn._cuda.nvrtc import compile_kernel
from jax_attn._cuda.parameters import declare
from jax_attn._cuda.plan import Plan

THREADS = 32


def kernel_of(name, parameters, body="", arch="sm_80", qualifiers=""):
    entry = f'extern "C" __global__ void {qualifiers} {name}(const __grid_constant__ Parameters p)'
    return compile_kernel(f"{declare(parameters)}{entry} {{\n{body}\n}}", name, arch)


def add_scaled(plan, source, target, factor, *, threads=THREADS, shared_bytes=0, arch="sm_80"):
    """Launches `target += factor * source`."""
    count = source.nbytes // 4
    parameters = {"source": source, "target": target, "factor": np.float32(factor), "count": np.int32(count)}
    body = "int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < p.count) p.target[i] += p.factor * p.source[i];"
    kernel = kernel_of("add_scaled", parameters, body, arch)
    plan.launch(kernel, blocks=-(-count // threads), threads=threads, shared_bytes=shared_bytes, parameters=parameters)


def scale(x, factor=2, **launch):
    """`factor * x`, as a memset and one launch."""
    plan = Plan()
    output = plan.output(x.shape, np.float32, zeroed=True)
    add_scaled(plan, plan.input(x), output, factor, **launch)
    return plan.run()[output]
