"""The launcher over the real driver, with kernels too simple to be at fault. Run this first on a new GPU."""

import functools

import jax
import numpy as np
import pytest

from support.cuda.toy_kernels import corner_tile, scale

X = np.arange(40, dtype=np.float32)

with_and_without_graphs = pytest.mark.parametrize(
    "options",
    [{"xla_gpu_graph_min_graph_size": 1_000_000}, {"xla_gpu_graph_min_graph_size": 1}],
    ids=["stream", "graph"],
)


@with_and_without_graphs
def test_a_memset_and_a_launch_with_opt_in_shared_memory(gpus, options):
    for gpu in gpus:
        arch = f"sm_{gpu.compute_capability.replace('.', '')}"
        double = jax.jit(functools.partial(scale, arch=arch, shared_bytes=60_000), compiler_options=options)
        inputs = [jax.device_put(X + step, gpu) for step in range(4)]  # New addresses make XLA update its graph.
        np.testing.assert_array_equal([double(x) for x in inputs], 2 * np.array(inputs))


@with_and_without_graphs
def test_a_tensor_map(gpus, options):
    if gpus[0].compute_capability != "9.0":
        pytest.skip("needs Hopper")
    load = jax.jit(corner_tile, compiler_options=options)
    for step, x in enumerate([jax.device_put(X + step, gpus[0]) for step in range(4)]):
        np.testing.assert_array_equal(load(x), [*X[36:] + step, 0, 0, 0, 0])
