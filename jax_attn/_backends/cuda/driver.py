"""What the installed NVIDIA driver says of itself."""

import ctypes


def cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, such as (12, 9); or None with no driver. This starts no GPU."""
    number = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return number.value // 1000, number.value % 1000 // 10
