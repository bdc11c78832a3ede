"""A stand-in for cuTensorMapEncodeTiled. Its encoding is `TensorMap` in executor/bulk_copy.cc."""

import struct

from support.ptx_simulator.errors import SimulatorError

# Indexed by CUtensorMapDataType. The packed 4- and 6-bit types that follow these are not modelled.
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)
_FIRST_FLOAT_TYPE = 6
_INTERLEAVE_32B = 2
_SWIZZLE_BYTES = (0, 32, 64, 128)


def _refusals(data_type, address, dims, strides, box, element_strides, interleave, swizzle, l2_promotion, oob_fill):
    """Yields each requirement of cuda.h that the arguments break."""
    for name, value, count in [
        ("data_type", data_type, len(_ELEMENT_BYTES)),
        ("interleave", interleave, 3),
        ("swizzle", swizzle, len(_SWIZZLE_BYTES)),
        ("l2_promotion", l2_promotion, 4),
        ("oob_fill", oob_fill, 2),
    ]:
        if not 0 <= value < count:
            yield f"{name} must be 0 to {count - 1}, got {value}"
    rank, least_rank = len(dims), 3 if interleave else 1
    if not least_rank <= rank <= 5:
        yield f"the rank must be {least_rank} to 5, got dims {dims}"
    if (len(strides), len(box), len(element_strides)) != (rank - 1, rank, rank):
        yield f"rank {rank} takes {rank - 1} strides, and {rank} entries in box and in element_strides"
    alignment = 32 if interleave == _INTERLEAVE_32B else 16
    if address % alignment or not address:
        yield f"address must be a non-zero multiple of {alignment}, got {address:#x}"
    if any(stride % alignment or not 0 <= stride < 2**40 for stride in strides):
        yield f"strides must be multiples of {alignment} bytes below 2**40, got {strides}"
    for name, values, most in [("dims", dims, 2**32), ("box", box, 256), ("element_strides", element_strides, 8)]:
        if not all(1 <= value <= most for value in values):
            yield f"{name} must each be 1 to {most}, got {values}"
    inner = box[0] * _ELEMENT_BYTES[data_type]
    if not interleave and inner % 16:
        yield f"box[0] must span a multiple of 16 bytes, got {inner}"
    if not interleave and swizzle and inner > _SWIZZLE_BYTES[swizzle]:
        yield f"box[0] spans {inner} bytes, more than the {_SWIZZLE_BYTES[swizzle]} of the swizzle"
    if interleave == _INTERLEAVE_32B and _SWIZZLE_BYTES[swizzle] != 32:
        yield "the 32-byte interleave needs the 32-byte swizzle"
    if oob_fill and data_type < _FIRST_FLOAT_TYPE:
        yield "oob_fill with NaN needs a floating-point data_type"


def encode_tensor_map(
    data_type, address, dims, strides, box, element_strides, interleave, swizzle, l2_promotion, oob_fill
):
    """Returns the 128 bytes of a tensor map, from cuTensorMapEncodeTiled's own arguments and enum values.

    Dimensions go innermost first, and `strides` are in bytes and leave the innermost out.
    """
    arguments = data_type, address, dims, strides, box, element_strides, interleave, swizzle, l2_promotion, oob_fill
    if refusal := next(_refusals(*arguments), None):
        raise SimulatorError(f"cuTensorMapEncodeTiled: {refusal}")

    def padded(values):
        return [*values, 1, 1, 1, 1][:5]

    return struct.pack(
        "<8sQ5Q5Q5H5B5B12x",
        b"tensrmap",
        address,
        *padded(dims),
        *padded([_ELEMENT_BYTES[data_type], *strides]),
        *padded(box),
        *padded(element_strides),
        *(len(dims), data_type, interleave, _SWIZZLE_BYTES[swizzle], oob_fill),
    )
