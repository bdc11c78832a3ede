"""The stand-in for the NVIDIA driver. It records each call, refuses what a real one would, and runs the simulator."""

import ctypes
import dataclasses
import enum
import math
import re
import struct
import threading

import simulator
from jax_attn._cuda.nvrtc import Kernel

DEFAULT_SHARED_BYTES = 48 * 1024
REGISTERS_PER_BLOCK = 65536
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # A CUfunction_attribute.


class Error(enum.IntEnum):
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_INVALID_IMAGE = 200
    CUDA_ERROR_NO_BINARY_FOR_GPU = 209
    CUDA_ERROR_INVALID_HANDLE = 400
    CUDA_ERROR_NOT_FOUND = 500
    CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES = 701
    CUDA_ERROR_LAUNCH_FAILED = 719


class Refusal(Exception):
    def __init__(self, error, reason):
        super().__init__(reason)
        self.error = error


def require(condition, reason, error=Error.CUDA_ERROR_INVALID_VALUE):
    if not condition:
        raise Refusal(error, reason)


# The kernel that each known cubin belongs to: the launcher hands over the cubin, and the simulator needs the PTX.
_kernels: dict[bytes, Kernel] = {}


def remember(kernel):
    _kernels[kernel.cubin[: _elf_size(kernel.cubin)]] = kernel


def _elf_size(header):
    """Where the later of an ELF file's two tables ends, which is how far a driver reads."""
    programs, sections, program_size, program_count, section_size, section_count = struct.unpack_from(
        "<32xQQ6x4H", header
    )
    return max(programs + program_size * program_count, sections + section_size * section_count)


@dataclasses.dataclass
class Module:
    """A loaded cubin. Its handle also serves for its one function."""

    kernel: Kernel
    context: int
    opted_in_bytes: int | None = None

    @property
    def static_shared_bytes(self):
        found = re.search(r"(\d+) bytes smem", self.kernel.log)
        return int(found[1]) if found else 0


class Driver:
    """Each `cu` method takes its C arguments as integers.

    `run(kernel, **launch)` stands for the GPU. `calls` has a (stage, function) pair for each call so far, and a
    function named in `failing` returns the error given there.
    """

    def __init__(self, run, version=13090):
        self.run = run
        self.version = version
        self.failing: dict[str, int] = {}
        self.calls: list[tuple[str, str]] = []
        self.modules: dict[int, Module] = {}
        # Set by the runtime for the custom call that this thread is in: stage, context, stream and memory.
        self.thread = threading.local()

    def dispatch(self, function, arguments):
        self.calls.append((self.thread.stage, function))
        try:
            require(function not in self.failing, "made to fail", self.failing.get(function))
            getattr(self, function)(*arguments)
        except Exception as error:  # Nothing may unwind into C. The launcher passes the text on, as an error string.
            self.thread.reason = f"{type(error).__name__}: {error}"
            return error.error if isinstance(error, Refusal) else Error.CUDA_ERROR_LAUNCH_FAILED
        return 0

    def cuDriverGetVersion(self, version):
        ctypes.c_int.from_address(version).value = self.version

    def cuGetErrorName(self, error, text):
        self._return_text(text, Error(error).name)

    def cuGetErrorString(self, error, text):
        require(error in list(Error), "no such error")
        self._return_text(text, self.thread.reason)

    def cuCtxGetCurrent(self, context):
        ctypes.c_void_p.from_address(context).value = self.thread.context

    def cuModuleLoadData(self, handle, image):
        kernel = _kernels.get(ctypes.string_at(image, _elf_size(ctypes.string_at(image, 64))))
        require(kernel, "not a cubin that was lowered", Error.CUDA_ERROR_INVALID_IMAGE)
        module = Module(kernel, self.thread.context)
        self.modules[id(module)] = module
        ctypes.c_void_p.from_address(handle).value = id(module)

    def cuModuleGetFunction(self, function, module, name):
        name = ctypes.string_at(name).decode()
        require(name == self._module(module).kernel.name, f"no function {name}", Error.CUDA_ERROR_NOT_FOUND)
        ctypes.c_void_p.from_address(function).value = module

    def cuFuncSetAttribute(self, function, attribute, value):
        module = self._module(function)
        require(attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES, f"unknown attribute {attribute}")
        module.opted_in_bytes = value

    def cuMemsetD8Async(self, address, value, count, stream):
        self._check_stream(stream)
        writeable = [array for array in self.thread.memory if array.flags.writeable]
        require(any(0 <= address - a.ctypes.data <= a.nbytes - count for a in writeable), "not within an output")
        ctypes.memset(address, value, count)

    def cuTensorMapEncodeTiled(self, result, data_type, rank, address, dims, strides, box, element_strides, *modes):
        require(result % 64 == 0, "the tensor map is not aligned to 64 bytes")
        dims, strides = _read(ctypes.c_uint64, dims, rank), _read(ctypes.c_uint64, strides, rank - 1)
        box, element_strides = _read(ctypes.c_uint32, box, rank), _read(ctypes.c_uint32, element_strides, rank)
        encoded = simulator.encode_tensor_map(data_type, address, dims, strides, box, element_strides, *modes)
        ctypes.memmove(result, bytes(encoded), 128)

    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared_bytes, stream, arguments, extra):
        module, grid, block = self._module(function), (gx, gy, gz), (bx, by, bz)
        self._check_stream(stream)
        require(arguments and not extra, "only kernelParams is supported")
        _check_resources(module, bx * by * bz, shared_bytes)
        parameters = ctypes.string_at(ctypes.c_void_p.from_address(arguments).value, module.kernel.parameter_bytes)
        memory = self.thread.memory
        self.run(module.kernel, grid=grid, block=block, shared_bytes=shared_bytes, parameters=parameters, memory=memory)

    def _module(self, handle):
        module = self.modules.get(handle)
        is_current = module is not None and module.context == self.thread.context
        require(is_current, "not loaded in the current context", Error.CUDA_ERROR_INVALID_HANDLE)
        return module

    def _check_stream(self, stream):
        require(stream == self.thread.stream, "not XLA's stream", Error.CUDA_ERROR_INVALID_HANDLE)

    def _return_text(self, address, text):
        self.thread.text = ctypes.create_string_buffer(text.encode())
        ctypes.c_void_p.from_address(address).value = ctypes.addressof(self.thread.text)


def _check_resources(module, threads, shared_bytes):
    """What depends on the loaded module. The simulator itself enforces the architecture's limits."""
    kernel = module.kernel
    allowed = module.opted_in_bytes
    if allowed is None:
        allowed = DEFAULT_SHARED_BYTES - module.static_shared_bytes
    require(shared_bytes <= allowed, f"{shared_bytes} bytes of dynamic shared memory, but {allowed} are allowed")

    # Registers are handed out by eights, to warps, in each of a multiprocessor's four partitions.
    registers = 8 * math.ceil(kernel.registers / 8) * 128 * math.ceil(threads / 128)
    reason = f"{threads} threads of {kernel.registers} registers"
    require(registers <= REGISTERS_PER_BLOCK, reason, Error.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES)


def _read(c_type, address, count):
    return tuple((c_type * count).from_address(address))
