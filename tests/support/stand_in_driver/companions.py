"""The little that the plugin asks of the CUDA runtime, NVML and cuDNN while it starts."""

import ctypes
from ctypes import c_int, c_uint, c_void_p

from support.stand_in_driver.libraries import write

_TEXT = ctypes.create_string_buffer(b"the stand-in has no such function")


def succeeds(*_):
    """A function whose effect nothing here depends on."""


def _not_supported(*_):
    return 3


def _text(*_):
    return ctypes.addressof(_TEXT)


class Runtime:
    def __init__(self, driver):
        self._driver = driver

    def cudaRuntimeGetVersion(self, version):
        write(c_int, version, 13000)

    def cudaDriverGetVersion(self, version):
        write(c_int, version, self._driver.version)

    def cudaGetDeviceCount(self, count):
        self._driver.cuDeviceGetCount(count)

    cudaGetErrorString = cudaGetErrorName = _text

    # The plugin registers its built-in kernels as it loads.
    cudaRegisterFatBinary = _text
    cudaRegisterFatBinaryEnd = cudaRegisterFunction = cudaRegisterVar = cudaUnregisterFatBinary = succeeds
    cudaGetLastError = cudaPeekAtLastError = succeeds


class Nvml:
    def __init__(self, release):
        self._release = release.encode() + b"\0"

    def nvmlDeviceGetCurrPcieLinkGeneration(self, device, generation):
        write(c_uint, generation, 5)

    def nvmlDeviceGetCurrPcieLinkWidth(self, device, width):
        write(c_uint, width, 16)

    def nvmlSystemGetDriverVersion(self, version):
        ctypes.memmove(version, self._release, len(self._release))

    def nvmlDeviceGetFieldValues(self, device, count, field):
        """The number of NVLinks, as an unsigned int."""
        write(c_uint, field + 24, 1)
        write(c_uint, field + 32, 0)

    nvmlErrorString = _text
    nvmlDeviceGetMigMode = nvmlDeviceGetGpuFabricInfoV = _not_supported
    nvmlInit = nvmlShutdown = nvmlDeviceGetHandleByIndex = nvmlDeviceGetHandleByPciBusId = succeeds


class Cudnn:
    def cudnnGetProperty(self, kind: c_int, value):
        write(c_int, value, (9, 99, 0)[kind])

    def cudnnGetVersion(self):
        return 99900

    def cudnnCreate(self, handle):
        write(c_void_p, handle, 1)

    cudnnGetErrorString = _text
    cudnnDestroy = cudnnSetStream = succeeds
