"""Verification with the simulator in place of the GPU, and no stored verdicts in between."""

import contextlib
from unittest import mock

import jax
from numpy.lib.stride_tricks import as_strided

from jax_attn._core.verification import first_use
from jax_attn._core.verification.check import check
from support.stand_in_driver import simulated_launches, xla_runtime


@contextlib.contextmanager
def collecting_kernels():
    """Yields a list of each `KernelUse` that is lowered within the block. None of them is checked."""
    uses = []
    simulated_launches.install()
    with mock.patch.object(first_use, "gate_for", lambda *_: uses.append):
        yield uses


def kernels_of(function, *arguments):
    """Under `use_implementation(..., arch=)`: the kernels that a function would launch, each once."""
    with collecting_kernels() as uses:
        jax.jit(lambda *arguments: function(*arguments)).trace(*arguments).lower(lowering_platforms=("cuda",))
    return list({use.digest: use for use in uses}.values())


def verdict_on(use, **simulation):
    """With the arguments of `simulated_launches.simulate`, which raises what the simulator finds, such as a race."""
    with simulated_launches.simulate(**simulation):
        return check(use, jax.devices("cpu")[0], before_launch=lambda: None)


def overruns_allowed():
    """Within it, as on a GPU, an access just beyond a buffer finds junk and is no error."""
    custom_call = xla_runtime.Gpu.custom_call

    def with_room(gpu, prepare_frame, execute_frame, device, memory):
        longer = [as_strided(x, (x.size + xla_runtime.GAP_BYTES // 2,), writeable=x.flags.writeable) for x in memory]
        return custom_call(gpu, prepare_frame, execute_frame, device, longer)

    return mock.patch.object(xla_runtime.Gpu, "custom_call", with_room)
