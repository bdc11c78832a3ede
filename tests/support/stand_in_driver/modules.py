"""The PTX behind what the driver is given to load: XLA's own kernels, and the cubins of jax_attn."""

import ctypes
import dataclasses
from ctypes import c_void_p

from support.ptx_simulator import program
from support.stand_in_driver.driver import Error, Function, kernel_at, require
from support.stand_in_driver.libraries import read


@dataclasses.dataclass(frozen=True)
class XlaKernel:
    """It has met no real ptxas, so nothing is known of its resources."""

    name: str
    ptx: str
    log = ""
    registers = 0


class XlaFunction(Function):
    def parameters_at(self, pointers):
        places = program.load(self.kernel.ptx, self.kernel.name).kernel.parameters
        packed = b""
        for (offset, size), pointer in zip(places, read(c_void_p, pointers, len(places)), strict=True):
            packed = packed.ljust(offset, b"\0") + ctypes.string_at(pointer, size)
        return packed


def image_at(address):
    """The kernel of a cubin, or PTX as text."""
    return kernel_at(address) if ctypes.string_at(address, 4) == b"\x7fELF" else ctypes.string_at(address).decode()


def function_in(image, name, context):
    if isinstance(image, str):
        require(f".entry {name}(" in image, f"no function {name}", Error.CUDA_ERROR_NOT_FOUND)
        return XlaFunction(XlaKernel(name, image), context)
    require(name == image.name, f"no function {name}", Error.CUDA_ERROR_NOT_FOUND)
    return Function(image, context)
