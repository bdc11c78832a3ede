"""Specialises a kernel: writes the constants that its source file reads, and compiles the two together.

Only what changes the instructions is a constant. Lengths, strides, head counts, window sizes and the scale are not.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_attn._backends.cuda import nvrtc, wgmma
from jax_attn._backends.cuda.parameters import Parameters, declare
from jax_attn._backends.cuda.tiles import Tiles, round_up
from jax_attn._problem.problem import Problem

_ELEMENTS = {np.dtype(jnp.bfloat16): "BFloat16", np.dtype(jnp.float16): "Float16", np.dtype(jnp.float32): "float"}

# ptxas fills the registers to hide latencies, and sometimes overshoots by a few, differently in each release. So a
# kernel that spills is compiled again with each of these options in turn.
_RESTRAINED, _FRUGAL = "--ptxas-options=--register-usage-level=2", "--define-macro=FRUGAL"
_ECONOMIES = ((), (_FRUGAL,), (_FRUGAL, _RESTRAINED), (_RESTRAINED,))

# A row's maximum up to which the kernels fuse its subtraction with the scale. A weight is then off by under 2**-13.
LARGEST_FUSED_SHIFT = 512


def stored_dim(dim: int) -> int:
    """A head dim as the kernels find it in global memory, whose rows they move 16 bytes at a time."""
    return round_up(dim, 8)


def specialise(file: str, problem: Problem, tiles: Tiles, parameters: Parameters) -> nvrtc.Kernel:
    """Compiles csrc/cuda/kernels/`file`.cu. Its name in profiles is like jax_attn_sm80_forward_bfloat16_d128."""
    dims = dict.fromkeys((problem.head_dim, problem.value_dim))
    name = f"jax_attn_{file}_{problem.dtype.name}_d{'_'.join(str(stored_dim(dim)) for dim in dims)}"
    bias_dtype = problem.dtype if problem.shapes.bias is None else problem.shapes.bias.dtype
    is_hopper = file.startswith("sm90")
    text = [
        declare(parameters),
        f"using Element = {_ELEMENTS[problem.dtype]};",
        f"using BiasElement = {_ELEMENTS[bias_dtype]};",
        _constants("options", _options(problem, is_forward="forward" in file)),
        _constants("tiles", dataclasses.asdict(tiles)),
        wgmma.declare(problem.dtype) if is_hopper else "",
        f"#define KERNEL_NAME {name}",
        f'#include "{file}.cu"\n',
    ]
    arch = "sm_90a" if is_hopper else f"sm_{problem.target.capability}"
    kernels = []
    for economies in _ECONOMIES:
        kernels.append(nvrtc.compile_kernel("\n".join(text), name, arch, *economies))
        if not kernels[-1].spill_bytes:
            break
    return min(kernels, key=lambda kernel: (len(kernel.advisories), kernel.spill_bytes))


def _options(problem: Problem, is_forward: bool) -> dict[str, Any]:
    config, shapes = problem.config, problem.shapes
    return {
        "head_dim": stored_dim(problem.head_dim),
        "value_dim": stored_dim(problem.value_dim),
        "query_lengths": shapes.query_lengths is not None,
        "key_lengths": shapes.key_lengths is not None,
        "offsets": shapes.offsets is not None,
        "left": config.left is not None,
        "right": config.right is not None,
        "segments": shapes.query_segments is not None,
        "mask": _per_score(shapes.mask),
        "scale_is_data": config.scale is None,
        "soft_cap": config.soft_cap is not None,
        "bias": _per_score(shapes.bias),
        "alibi": shapes.slopes is not None,
        "largest_fused_shift": LARGEST_FUSED_SHIFT,
        "dropout": config.dropout_rate > 0,
        "sinks": is_forward and shapes.sinks is not None,
        "reproducible": not is_forward and config.reproducible,
    }


def _per_score(array: Any) -> dict[str, bool]:
    queries, keys = (1, 1) if array is None else array.shape[-2:]
    return {"present": array is not None, "per_query": queries > 1, "per_key": keys > 1, "paired": keys % 2 == 0}


def _constants(name: str, value: Any) -> str:
    """A struct for a dictionary or named tuple, and otherwise a constant; named in the kernels' style."""
    title = name.title().replace("_", "")
    if isinstance(value, int):
        return f"static constexpr {type(value).__name__} k{title} = {str(value).lower()};"
    members = value if isinstance(value, dict) else value._asdict()
    return "\n".join([f"struct {title} {{", *(_constants(*member) for member in members.items()), "};"])
