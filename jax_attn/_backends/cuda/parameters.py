"""A kernel's one argument, `struct Parameters`: `declare` writes it as C++, and `pack` as the matching bytes."""

import dataclasses
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_attn._backends.cuda.tiles import round_up

_CPP_TYPES = {
    np.dtype(np.bool_): "bool",
    np.dtype(np.int8): "signed char",
    np.dtype(np.uint8): "unsigned char",
    np.dtype(np.int16): "short",
    np.dtype(np.uint16): "unsigned short",
    np.dtype(np.int32): "int",
    np.dtype(np.uint32): "unsigned",
    np.dtype(np.int64): "long long",
    np.dtype(np.uint64): "unsigned long long",
    np.dtype(jnp.float8_e4m3fn): "Float8",
    np.dtype(jnp.bfloat16): "BFloat16",
    np.dtype(np.float16): "Float16",
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
}
_PRELUDE = """\
struct Float8 { unsigned char bits; };
struct BFloat16 { unsigned short bits; };
struct Float16 { unsigned short bits; };
struct alignas(64) TensorMap { unsigned long long opaque[16]; };
template <class T> struct BufferSlice {
  const unsigned* words; long long first;
  __device__ operator T*() const { return (T*)(words + first); }
};
"""

# The driver's CUtensorMapDataType by dtype, and its CUtensorMapSwizzle by width in bytes.
DATA_TYPE_CODES = {
    np.dtype(np.bool_): 0,
    np.dtype(np.uint8): 0,
    np.dtype(np.uint16): 1,
    np.dtype(np.uint32): 2,
    np.dtype(np.int32): 3,
    np.dtype(np.float16): 6,
    np.dtype(np.float32): 7,
    np.dtype(jnp.bfloat16): 9,
}
SWIZZLE_CODES = {0: 0, 32: 1, 64: 2, 128: 3}


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """A dense, row-major input or output of a plan. As a parameter it is a typed pointer, const for an input."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_input: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class NullPointer:
    """A null pointer with an element type, so that code which `if constexpr` discards still compiles."""

    dtype: DTypeLike
    is_input: bool = False  # If so it has the type of an input, and a kernel may test at run time which it was given.


@dataclasses.dataclass(frozen=True)
class BufferSlice:
    """A pointer to one of several arrays of 32-bit elements in a uint32 buffer, which starts at word `first`."""

    buffer: Buffer
    dtype: DTypeLike
    first: int


class Strided:
    """A pointer, `.data`, followed by named 64-bit strides that count elements."""

    def __init__(self, data: Buffer | BufferSlice | NullPointer, /, **strides: int) -> None:
        self.data = data
        self.strides = {name: operator.index(stride) for name, stride in strides.items()}


def null_tensor(dtype: DTypeLike) -> Strided:
    """Stands for an array with the query's axes that a launch does not have."""
    return Strided(NullPointer(dtype), batch=0, row=0, head=0)


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor of `buffer`, which the driver encodes at each launch. Loads beyond `dims` give zeros.

    Axes go innermost first. `dims` and `box` count elements. `strides` count bytes and, as for the driver, leave out
    the innermost axis, which is dense. `swizzle` is the width of the shared-memory swizzle in bytes, or 0.
    """

    buffer: Buffer
    _: dataclasses.KW_ONLY
    dims: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int]
    swizzle: int

    def __post_init__(self) -> None:
        if limit := self._violated_limit():
            raise ValueError(f"A tensor map needs {limit}, but got {self}.")

    def _violated_limit(self) -> str | None:
        """The first limit of cuTensorMapEncodeTiled that this breaks. The driver would only say "invalid value"."""
        rank, itemsize = len(self.dims), self.buffer.dtype.itemsize
        if self.buffer.dtype not in DATA_TYPE_CODES:
            return f"a dtype among {', '.join(map(str, DATA_TYPE_CODES))}"
        if self.swizzle not in SWIZZLE_CODES:
            return f"a swizzle among {tuple(SWIZZLE_CODES)}"
        if not 1 <= rank <= 5 or len(self.box) != rank or len(self.strides) != rank - 1:
            return "1 to 5 dims, a box of the same rank, and a stride for each axis but the innermost"
        if not all(1 <= dim <= 2**32 for dim in self.dims):
            return "dims from 1 to 2**32"
        if not all(0 <= stride < 2**40 and stride % 16 == 0 for stride in self.strides):
            return "strides that are multiples of 16 bytes, below 2**40"
        if not all(1 <= size <= 256 for size in self.box):
            return "box sizes from 1 to 256"
        if self.box[0] * itemsize % 16 or 0 < self.swizzle < self.box[0] * itemsize:
            return "box rows that are a multiple of 16 bytes, and no wider than the swizzle"
        last = sum((dim - 1) * stride for dim, stride in zip(self.dims, (itemsize, *self.strides), strict=True))
        if last + itemsize > self.buffer.nbytes:
            return "dims and strides that stay within its buffer"
        return None


class SmallArray(NamedTuple):
    """A few 32-bit numbers. A launch concatenates all such arrays, so that XLA prepares them in one kernel."""

    array: Array
    is_written: bool = False
    strides: Mapping[str, int] | None = None  # With these, the kernel gets it as a `Strided`.


Parameter = Buffer | NullPointer | BufferSlice | Strided | TensorMap | np.generic
Parameters = Mapping[str, Parameter]
Arguments = dict[str, Parameter | SmallArray]  # Parameters, before each `SmallArray` has become a `BufferSlice`.


class Packed(NamedTuple):
    """The bytes of `struct Parameters`, and the pointers and tensor maps that the launcher fills in, by offset."""

    content: bytes
    pointers: dict[int, Buffer]
    tensor_maps: dict[int, TensorMap]


def declare(parameters: Parameters) -> str:
    """The C++ text of `struct Parameters`. It depends on the parameters' names and types, never on their values."""
    layout = list(_lay_out(parameters))
    members = "".join(f"  {member.cpp_type} {name};\n" for name, _, member in layout)
    # NVRTC has no offsetof. This is the form that its front end, EDG, takes as a constant.
    checks = "".join(f"static_assert(__INTADDR__(&((Parameters*)0)->{name}) == {at});\n" for name, at, _ in layout)
    size = len(pack(parameters).content)
    return f"{_PRELUDE}struct Parameters {{\n{members}}};\n{checks}static_assert(sizeof(Parameters) == {size});\n"


def pack(parameters: Parameters) -> Packed:
    """The bytes of the struct that `declare` declares."""
    content, alignment = b"", 1
    pointers, tensor_maps = {}, {}
    for _, offset, member in _lay_out(parameters):
        content = content.ljust(offset, b"\0") + member.content
        alignment = max(alignment, member.alignment)
        if isinstance(member.filled_from, Buffer):
            pointers[offset] = member.filled_from
        elif isinstance(member.filled_from, TensorMap):
            tensor_maps[offset] = member.filled_from
    size = round_up(len(content) or 1, alignment)  # An empty struct takes one byte.
    return Packed(content.ljust(size, b"\0"), pointers, tensor_maps)


class _Member(NamedTuple):
    cpp_type: str
    alignment: int
    content: bytes
    filled_from: Buffer | TensorMap | None = None


def _lay_out(parameters: Parameters) -> Iterator[tuple[str, int, _Member]]:
    """Each member with its name and offset, by C's rule: in order, each at its own alignment."""
    end = 0
    for name, value in parameters.items():
        member = _member(name, value)
        offset = round_up(end, member.alignment)
        end = offset + len(member.content)
        yield name, offset, member


def _member(name: str, value: Parameter) -> _Member:
    match value:
        case Buffer():
            return _Member(f"{'const ' * value.is_input}{_cpp_type(name, value.dtype)}*", 8, bytes(8), value)
        case NullPointer():
            return _Member(f"{'const ' * value.is_input}{_cpp_type(name, value.dtype)}*", 8, bytes(8))
        case BufferSlice():
            content = np.array([0, value.first], np.int64).tobytes()
            return _Member(f"BufferSlice<{_cpp_type(name, value.dtype)}>", 8, content, value.buffer)
        case Strided(data=Buffer() | BufferSlice() | NullPointer()):
            pointer = _member(name, value.data)
            strides = "".join(f" long long {stride};" for stride in value.strides)
            return pointer._replace(
                cpp_type=f"struct {{ {pointer.cpp_type} data;{strides} }}",
                content=pointer.content + np.array(list(value.strides.values()), np.int64).tobytes(),
            )
        case TensorMap():
            return _Member("TensorMap", 64, bytes(128), value)
        case np.generic():
            return _Member(_cpp_type(name, value.dtype), value.itemsize, value.tobytes())
    raise TypeError(
        f"Parameter {name!r} must be a Buffer or a NullPointer, a Strided of one, a BufferSlice, a TensorMap, or a "
        f"NumPy scalar such as np.int32(1), but got {value!r}."
    )


def _cpp_type(name: str, dtype: DTypeLike) -> str:
    if np.dtype(dtype) not in _CPP_TYPES:
        raise TypeError(
            f"Parameter {name!r} has dtype {np.dtype(dtype)}, not one of {', '.join(map(str, _CPP_TYPES))}."
        )
    return _CPP_TYPES[np.dtype(dtype)]
