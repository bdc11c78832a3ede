"""Launch plans: kernels, their parameters and their buffers, as data that one XLA custom call carries.

`Plan` collects the launches, `FrozenPlan` is the hashable result, and `FrozenPlan.attributes` is the form in which
csrc/cuda/plan.cc reads it.
"""

import dataclasses
import functools
import json
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import mlir, xla
from jax.typing import ArrayLike, DTypeLike

from jax_attn._backends.cuda.nvrtc import Kernel
from jax_attn._backends.cuda.parameters import DATA_TYPE_CODES, SWIZZLE_CODES, Buffer, Packed, Parameters, pack
from jax_attn._backends.custom_call import named_call, result_avals
from jax_attn._extension import native
from jax_attn._problem.cost import PassCost

# Exported and cached programs store this name and the attributes. If the attributes' format changes, so must the name.
TARGET = "jax_attn_cuda_launch_v1"


class TensorMapSlot(NamedTuple):
    """The arguments of cuTensorMapEncodeTiled, and where in the parameters its result goes."""

    offset: int
    buffer: int
    data_type: int
    swizzle: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Launch:
    """One kernel launch. Buffers are numbered as in the custom call: inputs first, then outputs."""

    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    parameters: bytes = dataclasses.field(repr=False)
    pointer_offsets: tuple[int, ...] = dataclasses.field(repr=False)
    pointer_buffers: tuple[int, ...] = dataclasses.field(repr=False)
    tensor_maps: tuple[TensorMapSlot, ...] = dataclasses.field(repr=False)

    def attributes(self) -> dict[str, object]:
        return {
            "name": self.kernel.name,
            "digest": self.kernel.digest,
            "cubin": self.kernel.cubin,
            "parameters": self.parameters,
            "tensor_maps": _list_attribute([_int64_attributes(**slot._asdict()) for slot in self.tensor_maps]),
        } | _int64_attributes(
            cuda_major=self.kernel.nvrtc_version[0],
            blocks=self.blocks,
            threads=self.threads,
            shared_bytes=self.shared_bytes,
            pointer_offsets=self.pointer_offsets,
            pointer_buffers=self.pointer_buffers,
        )


@dataclasses.dataclass(frozen=True)
class FrozenPlan:
    """A finished, hashable plan: the parameter of the primitive `launch_p`."""

    outputs: tuple[tuple[tuple[int, ...], np.dtype], ...]
    buffer_bytes: tuple[int, ...]
    zeroed: tuple[int, ...]
    launches: tuple[Launch, ...]
    in_place: tuple[tuple[int, int], ...] = ()  # Pairs of an input and the output that aliases it.
    cost: PassCost | None = None

    def attributes(self) -> dict[str, object]:
        launches = _list_attribute([launch.attributes() for launch in self.launches])
        found = {"launches": launches} | _int64_attributes(buffer_bytes=self.buffer_bytes, zeroed=self.zeroed)
        if self.cost:  # For XLA's GPU cost model, in the form that Pallas uses. `cost_analysis()` does not read it.
            found["cost_estimate_json"] = json.dumps({"flops": self.cost.flops, "bytes_accessed": self.cost.bytes})
        return found


class Plan:
    """Collects buffers and launches, which `run` turns into one custom call."""

    def __init__(self) -> None:
        self._inputs: dict[Buffer, ArrayLike] = {}
        self._outputs: list[Buffer] = []
        self._zeroed: list[Buffer] = []
        self._in_place: list[tuple[Buffer, Buffer]] = []
        self._launches: list[tuple[Kernel, int, int, int, Packed]] = []

    def input(self, array: ArrayLike) -> Buffer:
        """A buffer that holds `array`. Kernels must not write to it."""
        aval = jax.typeof(array)
        buffer = Buffer(aval.shape, aval.dtype, is_input=True)
        self._inputs[buffer] = array
        return buffer

    def output(self, shape: Sequence[int], dtype: DTypeLike = np.float32, zeroed: bool = False) -> Buffer:
        """A result or a workspace. It starts as zeros if `zeroed`, and otherwise as whatever the memory held."""
        buffer = Buffer(tuple(map(operator.index, shape)), np.dtype(dtype), is_input=False)
        self._outputs.append(buffer)
        if zeroed:
            self._zeroed.append(buffer)
        return buffer

    def output_from(self, array: ArrayLike) -> Buffer:
        """An output that aliases the input `array`, and so starts with its values."""
        start = self.input(array)
        buffer = self.output(start.shape, start.dtype)
        self._in_place.append((start, buffer))
        return buffer

    def launch(self, kernel: Kernel, *, blocks: int, threads: int, shared_bytes: int, parameters: Parameters) -> None:
        """Runs `kernel` on a 1-D grid, after the earlier launches. A grid of no blocks does nothing."""
        blocks, threads, shared_bytes = map(operator.index, (blocks, threads, shared_bytes))
        if not (0 <= blocks < 2**31 and 1 <= threads <= 1024 and shared_bytes >= 0):
            raise ValueError(
                f"{kernel.name} needs 0 <= blocks < 2**31, 1 <= threads <= 1024 and shared_bytes >= 0, "
                f"but got {blocks=}, {threads=} and {shared_bytes=}."
            )
        packed = pack(parameters)
        if len(packed.content) != kernel.parameter_bytes:
            raise ValueError(
                f"{kernel.name} does not take these {len(packed.content)} bytes of parameters. Its one argument must "
                "be a `const __grid_constant__ Parameters`, declared from the same parameters that it is launched with."
            )
        for buffer in (*packed.pointers.values(), *(tensor.buffer for tensor in packed.tensor_maps.values())):
            if buffer not in self._inputs and buffer not in self._outputs:
                raise ValueError(f"{kernel.name} was given {buffer}, which belongs to another plan.")
        if blocks:
            self._launches.append((kernel, blocks, threads, shared_bytes, packed))

    def run(self, cost: PassCost | None = None) -> dict[Buffer, jax.Array]:
        """Emits the custom call, and returns the array of each output buffer."""
        if self._launches:
            arrays = launch_p.bind(*self._inputs.values(), plan=self._freeze(cost))
        else:  # A custom call that enqueues nothing cannot be captured into a CUDA graph.
            starts = {buffer: self._inputs[start] for start, buffer in self._in_place}
            arrays = [starts.get(buffer, jnp.zeros(buffer.shape, buffer.dtype)) for buffer in self._outputs]
        return dict(zip(self._outputs, arrays, strict=True))

    def _freeze(self, cost: PassCost | None) -> FrozenPlan:
        numbers = {buffer: number for number, buffer in enumerate([*self._inputs, *self._outputs])}
        return FrozenPlan(
            outputs=tuple((buffer.shape, buffer.dtype) for buffer in self._outputs),
            buffer_bytes=tuple(buffer.nbytes for buffer in numbers),
            zeroed=tuple(numbers[buffer] for buffer in self._zeroed),
            launches=tuple(_freeze_launch(*launch, numbers) for launch in self._launches),
            in_place=tuple((numbers[start], self._outputs.index(buffer)) for start, buffer in self._in_place),
            cost=cost,
        )


def find_launches(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> list[Launch]:
    """Every launch in a result of `jax.make_jaxpr`, in order, each with its `kernel`, `threads` and `shared_bytes`."""
    launches: list[Launch] = []
    for equation in jaxpr.eqns:
        if equation.primitive is launch_p:
            launches += equation.params["plan"].launches
        for inner in core.jaxprs_in_params(equation.params):
            launches += find_launches(inner)
    return launches


def _freeze_launch(
    kernel: Kernel, blocks: int, threads: int, shared_bytes: int, packed: Packed, numbers: Mapping[Buffer, int]
) -> Launch:
    tensor_maps = tuple(
        TensorMapSlot(
            offset=offset,
            buffer=numbers[tensor.buffer],
            data_type=DATA_TYPE_CODES[tensor.buffer.dtype],
            swizzle=SWIZZLE_CODES[tensor.swizzle],
            dims=tuple(tensor.dims),
            strides=tuple(tensor.strides),
            box=tuple(tensor.box),
        )
        for offset, tensor in packed.tensor_maps.items()
    )
    pointer_buffers = tuple(numbers[buffer] for buffer in packed.pointers.values())
    return Launch(
        kernel, blocks, threads, shared_bytes, packed.content, tuple(packed.pointers), pointer_buffers, tensor_maps
    )


def _int64_attributes(**values: int | Sequence[int]) -> dict[str, object]:
    return {name: np.array(value, np.int64)[()] for name, value in values.items()}


def _list_attribute(items: Sequence[object]) -> dict[str, object]:
    """A list as a dictionary keyed by index, since FFI attributes have no lists."""
    return {str(number): item for number, item in enumerate(items)}


launch_p = core.Primitive("jax_attn_launch")
launch_p.multiple_results = True
launch_p.def_impl(functools.partial(xla.apply_primitive, launch_p))
launch_p.def_abstract_eval(lambda *inputs, plan: result_avals(inputs, plan.outputs))


def lowering(target: str) -> mlir.LoweringRule:
    """The rule that lowers `launch_p` to a call of the FFI target of that name."""

    def launch(*inputs: jax.Array, plan: FrozenPlan) -> list[jax.Array]:
        call = jax.ffi.ffi_lowering(target, operand_output_aliases=dict(plan.in_place))
        results = (jax.ShapeDtypeStruct(*output) for output in plan.outputs)
        return named_call(plan.launches[0].kernel.name, functools.partial(call, **plan.attributes()), inputs, results)

    return mlir.lower_fun(launch)


mlir.register_lowering(launch_p, lowering(TARGET), platform="cuda")
# Upper case: under "cuda" the target would wait in a queue that the GPU plugin never reads.
jax.ffi.register_ffi_target(TARGET, native.cuda.handlers(), platform="CUDA")
