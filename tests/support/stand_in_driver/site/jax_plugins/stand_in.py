"""JAX calls each plugin's `initialize` before it starts any backend. It would look for /dev/nvidia0 next."""

from jax._src import hardware_utils


def initialize():
    hardware_utils.has_visible_nvidia_gpu = lambda: True
