"""Many threads, and many calls."""

import ctypes
import gc
import platform
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support.harness import make_inputs


@jax.jit
def gradients(query, key, value, d_output):
    attend = jax.vjp(lambda *arrays: jax_attn.dot_product_attention(*arrays, is_causal=True), query, key, value)
    return attend[1](d_output)


def test_sixteen_threads_on_eight_devices_get_the_same_bits():
    """One head's blocks wait for each other at dQ, while other calls occupy the pool."""
    inputs = make_inputs(1, 600, heads=1, dim=32, dtype=np.float32)
    expected = np.array(gradients(**inputs))

    def work(thread):
        arrays = jax.device_put(inputs, jax.devices("cpu")[thread % 8])
        return [np.array(gradients(**arrays)) for _ in range(10)]

    with ThreadPoolExecutor(16) as pool:
        for results in pool.map(work, range(16), timeout=120):
            np.testing.assert_array_equal(results, [expected] * 10)


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "in_use", "g", "h"))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc's allocator")
@pytest.mark.slow
def test_ten_thousand_calls_leak_nothing():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    inputs = jax.device_put(make_inputs(1, 130, heads=2, dim=32, dtype=jnp.bfloat16))

    def allocated_after(calls):
        for _ in range(calls):
            jax.block_until_ready(gradients(**inputs))
        gc.collect()
        info = mallinfo()
        return info.in_use + info.mapped

    # Each of the pool's threads allocates its scratch once, when it first gets work. A leak would show in every round.
    totals = [allocated_after(2000) for _ in range(6)]
    assert min(np.diff(totals)) < 2000 * 8, "the smallest allocation is 32 bytes"
