"""No wait in a kernel is unbounded, and warps that poll a counter keep out of other warps' way."""

import re

import jax.numpy as jnp
import pytest

from jax_attn._backends.cuda import nvrtc
from jax_attn._tools.cli.calls import SampleCall
from jax_attn._tools.cli.kernels import launches_of
from support.harness import SM80, SM90, make_inputs, run
from support.ptx_simulator import SimulatorError

pytestmark = pytest.mark.skipif(nvrtc.unavailable() is not None, reason="needs NVRTC")


def test_every_instruction_that_waits_is_in_a_bounded_loop():
    for name, text in nvrtc.sources().items():
        outside = re.sub(r"BOUNDED_WAIT\(.*?:\s*:", "", re.sub("//.*", "", text), flags=re.DOTALL)
        assert not re.search(r"try_wait|test_wait|ld\.acquire|ld\.volatile|ld\.relaxed", outside), name


def with_the_limit_passed(ptx):
    """Edits PTX so that every wait has already timed out. `test_wait` fails where the simulator's `try_wait` blocks."""
    return ptx.replace("mov.u32 start, %clock_hi", "mov.u32 start, -65").replace("try_wait", "test_wait")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes", "options"),
    [(SM90, (1, 300), {}), (SM80, (1, 1, 2000), {}), (SM80, (1, 600), {"reproducible": True})],
    ids=["mbarrier", "merging splits", "semaphore"],
)
def test_a_wait_past_its_limit_ends_the_kernel(family, sizes, options):
    inputs = make_inputs(*sizes, heads=1, dtype=jnp.bfloat16) | options
    with pytest.raises(SimulatorError, match="out of bounds: 4 bytes at global address 0x0,"):
        for seed in range(8):  # Under some schedules, no block has to wait for another.
            with family.active(seed, with_the_limit_passed):
                run(inputs)


def test_each_counter_of_a_decoding_step_has_a_cache_line_of_its_own():
    call = SampleCall(batch=3, query_length=1, key_length=8192, head_dim=64, options=("lengths",))
    launch = launches_of(call, "sm_80")[0]
    # A `BufferSlice` is a pointer to the joined buffer, and then the index of its first word.
    joined = max(launch.pointer_buffers, key=launch.pointer_buffers.count)
    firsts = [
        int.from_bytes(launch.parameters[offset + 8 : offset + 16], "little")
        for offset, buffer in zip(launch.pointer_offsets, launch.pointer_buffers, strict=True)
        if buffer == joined
    ]
    assert firsts[-2:] == [0, 32] and min(firsts[:-2]) == 64
