"""What the runner needs from a contender: one of the implementations that the benchmark compares."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from jax.stages import Compiled

from jax_attn._tools.bench.timing import Work


class Memory(NamedTuple):
    temporary_bytes: int | None = None
    result_bytes: int | None = None


class FirstRun(NamedTuple):
    error: float  # Relative to the reference.
    work: Work  # The call to time, if the error is small enough.
    memory: Memory | None = None  # For contenders whose memory use is only known once they have run.


class Trial(NamedTuple):
    """One contender, compiled for one case. Nothing has run yet, and no input is on the device."""

    check: Callable[[], FirstRun]
    memory: Memory = Memory()
    note: str = ""


class Framework(Protocol):
    """A module that can measure the device's peak arithmetic rate and memory bandwidth."""

    def matrix_product(self, size: int, dtype: str) -> Work: ...

    def copy(self, size: int) -> Work:
        """Reads `size` bytes, and writes as many."""


def memory_of(compiled: Compiled) -> Memory:
    """A donated buffer that is updated in place, such as a KV cache, does not count as a result."""
    if memory := compiled.memory_analysis():
        return Memory(memory.temp_size_in_bytes, memory.output_size_in_bytes - memory.alias_size_in_bytes)
    return Memory()
