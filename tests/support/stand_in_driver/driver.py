"""The part of the NVIDIA driver that the launcher uses. It refuses what a real one would, and runs the simulator."""

import collections
import ctypes
import dataclasses
import enum
import functools
import math
import re
import struct
import threading
import types
from ctypes import c_int, c_uint, c_uint8, c_uint64, c_void_p

from support import ptx_simulator
from support.stand_in_driver import libraries
from support.stand_in_driver.libraries import read, write

DEFAULT_SHARED_BYTES = 48 * 1024
REGISTERS_PER_BLOCK = 65536
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # A CUfunction_attribute.
FIRST_CONTEXT = 0xC0000  # The handle of device 0's.


def device_of(context):
    return context - FIRST_CONTEXT


class Error(enum.IntEnum):
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_INVALID_IMAGE = 200
    CUDA_ERROR_NO_BINARY_FOR_GPU = 209
    CUDA_ERROR_SHARED_OBJECT_INIT_FAILED = 303  # XLA's, for a function that is missing. LD_DEBUG=libs names it.
    CUDA_ERROR_INVALID_HANDLE = 400
    CUDA_ERROR_NOT_FOUND = 500
    CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES = 701
    CUDA_ERROR_LAUNCH_FAILED = 719
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900


class Refusal(Exception):
    def __init__(self, error, reason):
        super().__init__(reason)
        self.error = error


def require(condition, reason, error=Error.CUDA_ERROR_INVALID_VALUE):
    if not condition:
        raise Refusal(error, reason)


# The kernel that each known cubin belongs to: the launcher hands over the cubin, and the simulator needs the PTX.
_kernels = {}


def remember(kernel):
    _kernels[kernel.cubin[: _elf_size(kernel.cubin)]] = kernel


def kernel_at(address):
    """The `nvrtc.Kernel` whose cubin lies there."""
    from jax_attn._backends.cuda import cache, nvrtc  # Not at the top: the stand-ins must be loaded before JAX is.

    cubin = ctypes.string_at(address, _elf_size(ctypes.string_at(address, 64)))
    if cubin not in _kernels and (name := re.search(rb"\.text\.(\w+)", cubin)):
        # A program from JAX's persistent cache was lowered by another process, but the kernel cache has its PTX.
        for entry in cache.folder().glob(f"{name[1].decode()}-*"):
            if (payload := cache.load(entry.name)) and cubin in payload:
                remember(nvrtc._parse_output(*entry.name.split("-")[:2], nvrtc._Output(*payload.split(b"\0", 2))))
    require(cubin in _kernels, "not a cubin that was compiled here", Error.CUDA_ERROR_INVALID_IMAGE)
    return _kernels[cubin]


@functools.cache
def _lasting(text):
    return ctypes.create_string_buffer(text.encode())


def _elf_size(header):
    """Where the later of an ELF file's two tables ends, which is how far a driver reads."""
    programs, sections, program_size, program_count, section_size, section_count = struct.unpack_from(
        "<32xQQ6x4H", header
    )
    return max(programs + program_size * program_count, sections + section_size * section_count)


@dataclasses.dataclass
class Function:
    """A kernel in one context. A module of the launcher's has one function, so one handle serves for both."""

    kernel: object  # An `nvrtc.Kernel`, or its like.
    context: int
    opted_in_bytes: int | None = None

    def parameters_at(self, pointers):
        return ctypes.string_at(read(c_void_p, pointers), self.kernel.parameter_bytes)

    def check_resources(self, threads, shared_bytes):
        """What depends on the loaded module. The simulator itself enforces the architecture's limits."""
        kernel, allowed = self.kernel, self.opted_in_bytes
        if allowed is None:
            static = re.search(r"(\d+) bytes smem", kernel.log)
            allowed = DEFAULT_SHARED_BYTES - (int(static[1]) if static else 0)
        require(shared_bytes <= allowed, f"{shared_bytes} bytes of dynamic shared memory, but {allowed} are allowed")

        # Registers are handed out by eights, to warps, in each of a multiprocessor's four partitions.
        registers = 8 * math.ceil(kernel.registers / 8) * 128 * math.ceil(threads / 128)
        reason = f"{threads} threads of {kernel.registers} registers"
        require(registers <= REGISTERS_PER_BLOCK, reason, Error.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES)


class Driver:
    """Each `cu` method takes its C arguments as integers; see `libraries.call`.

    `run(kernel, **launch)` stands for the GPU. `calls` has a (stage, function) pair for each call so far, and a
    function named in `failing` returns the error given there.
    """

    def __init__(self, run, version=13090):
        self.run = run
        self.version = version
        self.failing: dict[str, int] = {}
        self.calls: list[tuple[str, str]] = []
        self.functions: dict[int, Function] = {}
        # Not `threading.local`, which forgets a thread of XLA's each time that it leaves Python.
        self._threads = collections.defaultdict(lambda: types.SimpleNamespace(stage=None, context=None, reason=""))

    @property
    def thread(self):
        """For the custom call that this thread is in, the runtime sets its stage, context, stream and memory."""
        return self._threads[threading.get_ident()]

    def dispatch(self, function, arguments):
        self.calls.append((self.thread.stage, function))
        try:
            require(function not in self.failing, "made to fail", self.failing.get(function))
            libraries.call(getattr(self, function), arguments)
        except Exception as error:  # Nothing may unwind into C. The launcher passes the text on, as an error string.
            self.thread.reason = f"{type(error).__name__}: {error}"
            return error.error if isinstance(error, Refusal) else Error.CUDA_ERROR_LAUNCH_FAILED
        return 0

    def cuDriverGetVersion(self, version):
        write(c_int, version, self.version)

    def cuGetErrorName(self, error: c_int, text):
        self._return_text(text, Error(error).name)

    def cuGetErrorString(self, error: c_int, text):
        require(error in list(Error), "no such error")
        self._return_text(text, self.thread.reason)

    def cuCtxGetCurrent(self, context):
        write(c_void_p, context, self.thread.context)

    def cuModuleLoadData(self, module, image):
        write(c_void_p, module, self._add(Function(kernel_at(image), self.thread.context)))

    def cuModuleGetFunction(self, function, module, name):
        name = ctypes.string_at(name).decode()
        require(name == self._function(module).kernel.name, f"no function {name}", Error.CUDA_ERROR_NOT_FOUND)
        write(c_void_p, function, module)

    def cuFuncSetAttribute(self, function, attribute: c_int, value: c_int):
        require(attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES, f"unknown attribute {attribute}")
        self._function(function).opted_in_bytes = value

    def cuMemsetD8Async(self, address, value: c_uint8, count, stream):
        self._check_writeable(address, count)
        self._enqueue(stream, lambda: ctypes.memset(address, value, count))

    def cuTensorMapEncodeTiled(
        self, result, data_type: c_int, rank: c_uint, address, dims, strides, box, element_strides, *modes: c_int
    ):
        require(result % 64 == 0, "the tensor map is not aligned to 64 bytes")
        dims, strides = read(c_uint64, dims, rank), read(c_uint64, strides, rank - 1)
        box, element_strides = read(c_uint, box, rank), read(c_uint, element_strides, rank)
        encoded = ptx_simulator.encode_tensor_map(data_type, address, dims, strides, box, element_strides, *modes)
        ctypes.memmove(result, bytes(encoded), 128)

    # fmt: off
    def cuLaunchKernel(
        self, function, gx: c_uint, gy: c_uint, gz: c_uint, bx: c_uint, by: c_uint, bz: c_uint, shared_bytes: c_uint,
        stream, arguments, extra,
    ):
        # fmt: on
        require(arguments and not extra, "only kernelParams is supported")
        self._enqueue(stream, self._launch(function, (gx, gy, gz), (bx, by, bz), shared_bytes, arguments))

    def _launch(self, handle, grid, block, shared_bytes, arguments):
        """The work of a launch. It has its own copy of the parameters, as a real driver takes one."""
        function = self._function(handle)
        function.check_resources(math.prod(block), shared_bytes)
        parameters = function.parameters_at(arguments)
        launch = {"grid": grid, "block": block, "shared_bytes": shared_bytes, "parameters": parameters}
        return lambda: self.run(function.kernel, **launch, memory=self._memory_for(parameters))

    def _enqueue(self, stream, work):
        require(stream == self.thread.stream, "not XLA's stream", Error.CUDA_ERROR_INVALID_HANDLE)
        work()

    def _memory_for(self, parameters):
        """The arrays that work with these parameters may touch."""
        return self.thread.memory

    def _check_writeable(self, address, count):
        writeable = [array for array in self._memory_for(struct.pack("Q", address)) if array.flags.writeable]
        require(any(0 <= address - a.ctypes.data <= a.nbytes - count for a in writeable), "not within an output")

    def _add(self, function):
        self.functions[id(function)] = function
        return id(function)

    def _function(self, handle):
        function = self.functions.get(handle)
        is_current = function is not None and function.context == self.thread.context
        require(is_current, "not loaded in the current context", Error.CUDA_ERROR_INVALID_HANDLE)
        return function

    def _return_text(self, address, text):
        write(c_void_p, address, ctypes.addressof(_lasting(text)))
