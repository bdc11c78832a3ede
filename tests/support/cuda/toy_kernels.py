"""Small kernels and plans that the run-time layer's tests share."""

import functools

import jax
import numpy as np

from jax_attn._backends.cuda.nvrtc import compile_kernel
from jax_attn._backends.cuda.parameters import TensorMap, declare
from jax_attn._backends.cuda.plan import Plan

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


def run_kernel(
    x, body, *, threads=1, shared_bytes=0, arch="sm_80", qualifiers="", extra=lambda source: {}, name="kernel"
):
    plan = Plan()
    source, output = plan.input(x), plan.output(x.shape, x.dtype)
    parameters = {"source": source, "output": output} | extra(source)
    kernel = kernel_of(name, parameters, body, arch, qualifiers)
    plan.launch(kernel, blocks=1, threads=threads, shared_bytes=shared_bytes, parameters=parameters)
    return jax.block_until_ready(plan.run()[output])


LOAD_A_TILE = r"""
__shared__ alignas(128) float tile[8];
__shared__ unsigned long long barrier;
unsigned tile_address = __cvta_generic_to_shared(tile), barrier_address = __cvta_generic_to_shared(&barrier);
asm volatile(R"({
  .reg .pred done;
  mbarrier.init.shared::cta.b64 [%1], 1;
  fence.proxy.async.shared::cta;
  mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], 32;
  cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {%3, %3}], [%1];
wait:
  mbarrier.try_wait.parity.shared::cta.b64 done, [%1], 0;
  @!done bra wait;
})" :: "r"(tile_address), "r"(barrier_address), "l"(&p.map), "r"(4) : "memory");
for (int i = 0; i < 8; ++i) p.output[i] = tile[i];
"""


def corner_tile(x):
    """Of `x` as 5 rows of 8, the 2 by 4 tile at (4, 4), loaded by TMA. Its second row is out of bounds."""
    tensor_map = functools.partial(TensorMap, dims=(8, 5), strides=(32,), box=(4, 2), swizzle=0)
    return run_kernel(x, LOAD_A_TILE, arch="sm_90a", extra=lambda source: {"map": tensor_map(source)})[:8]
