import random
import struct

import jax.numpy as jnp
import numpy as np
import pytest

from jax_attn._backends.cuda.nvrtc import compile_kernel
from jax_attn._backends.cuda.parameters import Buffer, NullPointer, Strided, TensorMap, declare, pack
from support.cuda.toy_kernels import kernel_of

MATRIX = Buffer((8, 64), np.dtype(jnp.bfloat16), is_input=True)
OUTPUT = Buffer((8,), np.dtype(np.float32), is_input=False)
TILE = {"dims": (64, 8), "strides": (128,), "box": (64, 8), "swizzle": 128}


def test_values_lie_where_c_would_put_them():
    tile = TensorMap(MATRIX, **TILE)
    packed = pack(
        {
            "heads": np.int32(-8),
            "query": Strided(MATRIX, row=2**40, head=-1),
            "flag": np.True_,
            "scale": np.float32(0.5),
            "sinks": NullPointer(np.float32),
            "tile": tile,
            "output": OUTPUT,
        }
    )
    assert packed.content == struct.pack("@iPqq?fP", -8, 0, 2**40, -1, True, 0.5, 0).ljust(256, b"\0")
    assert packed.pointers == {8: MATRIX, 192: OUTPUT}
    assert packed.tensor_maps == {64: tile}


@pytest.mark.parametrize("seed", range(4))
def test_the_compiler_agrees_with_any_layout(seed):
    scalars = [np.True_, np.int8(1), np.uint16(1), np.float16(1), np.int32(1), np.float32(1), np.int64(1)]
    others = [
        MATRIX,
        NullPointer(bool),
        Strided(OUTPUT),
        Strided(NullPointer(np.int32), a=1, b=2),
        TensorMap(MATRIX, **TILE),
    ]
    values = random.Random(seed).choices(scalars + others, k=10 * seed)
    parameters = {f"member{i}": value for i, value in enumerate(values)}
    assert kernel_of("k", parameters).parameter_bytes == len(pack(parameters).content)


def test_a_wrong_offset_does_not_compile():
    source = declare({"first": np.int32(0), "second": np.int32(0), "third": np.int64(0)})
    with pytest.raises(RuntimeError, match="static assertion failed"):
        compile_kernel(source.replace("int first;\n  int second;", "int second;\n  int first;"), "k", "sm_80")


def test_members_have_their_types():
    members = {
        "input": (MATRIX, "input", "const BFloat16*"),
        "output": (OUTPUT, "output", "float*"),
        "half": (NullPointer(np.float16), "half", "Float16*"),
        "mask": (Strided(NullPointer(bool), row=1), "mask.data", "bool*"),
        "bias": (Strided(MATRIX, row=1), "bias.row", "long long"),
        "tile": (TensorMap(MATRIX, **TILE), "tile", "TensorMap"),
        "threshold": (np.uint32(1), "threshold", "unsigned"),
    }
    # A pointer to a pointer converts only to one of the very same type.
    body = "".join(f"{{ {cpp_type} const* address = &p.{path}; }}" for _, path, cpp_type in members.values())
    assert kernel_of("k", {name: value for name, (value, _, _) in members.items()}, body).parameter_bytes == 256


def test_the_declaration_does_not_depend_on_values():
    def declared(n):
        matrix = Buffer((8 * n, 64), MATRIX.dtype, is_input=True)
        tile = TensorMap(matrix, **TILE | {"dims": (64, 8 * n)})
        return declare({"n": np.int32(n), "matrix": Strided(matrix, row=n), "tile": tile})

    assert declared(1) == declared(2)


@pytest.mark.parametrize("value", [1, 0.5, None, np.zeros(2), np.complex64(1), Strided(np.zeros(2), row=1)])
def test_a_value_with_no_c_type_is_refused(value):
    with pytest.raises(TypeError, match="Parameter 'heads'"):
        declare({"heads": value})


@pytest.mark.parametrize(
    ("change", "need"),
    [
        ({"swizzle": 16}, "a swizzle among"),
        ({"strides": (2, 128)}, "a stride for each axis but the innermost"),
        ({"box": (64,)}, "a box of the same rank"),
        ({"dims": (64, 0)}, "dims from 1"),
        ({"strides": (120,)}, "multiples of 16 bytes"),
        ({"box": (64, 257)}, "box sizes from 1 to 256"),
        ({"box": (4, 8)}, "box rows that are a multiple of 16 bytes"),
        ({"swizzle": 64}, "no wider than the swizzle"),
        ({"dims": (65, 8)}, "stay within its buffer"),
    ],
)
def test_a_tensor_map_beyond_the_drivers_limits_is_refused(change, need):
    with pytest.raises(ValueError, match=need):
        TensorMap(MATRIX, **TILE | change)
