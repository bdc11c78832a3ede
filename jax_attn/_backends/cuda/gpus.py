"""The properties of each GPU architecture, and the limits that all the CUDA kernels share."""

import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_attn._backends.cuda import nvrtc
from jax_attn._problem import Problem
from jax_attn._problem.operands import QUERY
from jax_attn._problem.sparse import ChosenKeys
from jax_attn._problem.storage import Storage

_MAX_LENGTH = 2**30 - 1  # Kernels add two positions in 32 bits.
_MAX_ROWS = 2**31 - 1  # Block indices are int32, and a block may have just one row.


class Gpu(NamedTuple):
    shared_bytes: int  # The most that one block may have. A multiprocessor has 1 KiB more, and each block costs 1 KiB.
    multiprocessors: int  # This and `l2_bytes` affect only scheduling, never correctness.
    l2_bytes: int

    def blocks_per_multiprocessor(self, shared_bytes: int) -> int:
        return (self.shared_bytes + 1024) // (shared_bytes + 1024)


# By compute capability, the figures of each architecture's best-known card.
_GPUS = {
    80: Gpu(163 << 10, 108, 40 << 20),
    86: Gpu(99 << 10, 84, 6 << 20),
    87: Gpu(163 << 10, 16, 4 << 20),
    89: Gpu(99 << 10, 128, 72 << 20),
    90: Gpu(227 << 10, 132, 50 << 20),
    100: Gpu(227 << 10, 148, 126 << 20),
    103: Gpu(227 << 10, 148, 126 << 20),
    120: Gpu(99 << 10, 170, 96 << 20),
}


def capability_of(arch: object) -> int:
    """The compute capability of an architecture's name: 90 for "sm_90" or "sm_90a"."""
    match = re.fullmatch(r"sm_(\d{2,3})a?", arch) if isinstance(arch, str) else None
    if match is None:
        raise ValueError(f"`arch` must name a CUDA architecture, such as 'sm_86' or 'sm_90'; got {arch!r}.")
    return int(match[1])


def capability_of_device(device: jax.Device) -> int:
    """The compute capability of a GPU: 90 for an H100."""
    return int(device.compute_capability.replace(".", ""))


def gpu_of(problem: Problem) -> Gpu:
    """The target GPU's properties. An unlisted architecture gets sm_86's, which has the least shared memory."""
    gpu = _GPUS.get(problem.target.capability or 0, _GPUS[86])
    return gpu._replace(multiprocessors=problem.target.multiprocessors or gpu.multiprocessors)


def has_vector_atomics(problem: Problem) -> bool:
    """Whether one instruction can add to four floats atomically."""
    return (problem.target.capability or 0) >= 90


def refusals(problem: Problem) -> list[str]:
    """The reasons why no kernel family can serve this call."""
    if any(map(jax.export.is_symbolic_dim, problem.config.sizes(problem.shapes).values())):
        return ["a launch plan needs concrete sizes, and these are symbolic"]
    reasons = []
    if (problem.target.capability or 0) < 80:
        reasons.append(f"the kernels need Ampere (sm_80) or newer, and this is sm_{problem.target.capability}")
    elif reason := nvrtc.unavailable(problem.target.capability):
        reasons.append(reason)
    if problem.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        reasons.append(f"the kernels take bfloat16, float16 and float32, not {problem.dtype}")
    if problem.dtype == jnp.float32 and problem.config.precision == "F64_F64_F64":
        reasons.append("the matmul precision 'F64_F64_F64' asks for float64 products, and the kernels have float32's")
    longest = max(problem.query_length, problem.key_length)
    rows = math.prod(problem.batch_shape(QUERY)) * (problem.query_length if problem.config.find(Storage) else longest)
    if longest > _MAX_LENGTH or problem.heads * rows > _MAX_ROWS:
        reasons.append("a length must be below 2**30, and batch * heads * length below 2**31")
    if (chosen := problem.config.find(ChosenKeys)) and chosen.keys_per_query(problem.shapes) > _MAX_LENGTH:
        reasons.append("a list's entries times `block_size` must be below 2**30")
    return reasons
