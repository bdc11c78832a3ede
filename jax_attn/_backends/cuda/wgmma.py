"""Generates the C++ wrappers of wgmma. Each width lists a different number of registers, so no template can."""

import functools

import numpy as np

_TYPES = {"bfloat16": "bf16", "float16": "f16"}


@functools.cache
def declare(dtype: np.dtype) -> str:
    """Overloads of `wgmma<kAdd, kTransposeA, kTransposeB>(d, a, b)`: d = a b, or d += a b, for 64 x width x 16.

    `b` is a shared-memory descriptor, and `a` is another or four registers.
    """
    widths = [*range(16, 64, 8), *range(64, 257, 16)]
    return "".join(_overload(_TYPES[dtype.name], width, registers) for width in widths for registers in (False, True))


def _overload(element: str, width: int, a_in_registers: bool) -> str:
    count = width // 2
    if a_in_registers:
        a_type, inputs = "const unsigned (&a)[4]", [f'"r"(a[{i}])' for i in range(4)]
    else:
        a_type, inputs = "unsigned long long a", ['"l"(a)']
    inputs += ['"l"(b)', '"n"(int(kAdd))', '"n"(int(kTransposeA))', '"n"(int(kTransposeB))']

    numbers = [f"%{i}" for i in range(count + len(inputs))]
    *a, b, add, transpose_a, transpose_b = numbers[count:]
    operands = [_braced(numbers[:count]), _braced(a) if a_in_registers else a[0], b, "add", "1", "1"]
    operands += [transpose_b] if a_in_registers else [transpose_a, transpose_b]
    instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{element}.{element} {', '.join(operands)}"

    def statement(constraint: str) -> str:
        outputs = ", ".join(f'"{constraint}"(d[{i}])' for i in range(count))
        text = f"{{ .reg .pred add; setp.ne.b32 add, {add}, 0; {instruction}; }}"
        return f'asm volatile("{text}" : {outputs} : {", ".join(inputs)});'

    return (
        "template <bool kAdd, bool kTransposeA, bool kTransposeB>\n"
        f"__device__ __forceinline__ void wgmma(float (&d)[{count}], {a_type}, unsigned long long b) {{\n"
        f"  if constexpr (kAdd) {statement('+f')}\n"
        f"  else {statement('=f')}\n"
        "}\n"
    )


def _braced(operands: list[str]) -> str:
    return f"{{{', '.join(operands)}}}"
