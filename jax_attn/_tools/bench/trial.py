"""What the runner needs of a contender."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from jax_attn._tools.bench.timing import Work


@dataclass
class Trial:
    """One contender, compiled for one case. Nothing has run yet, and no input is on the device."""

    check: Callable[[], tuple[float, Work]]  # Runs it once. Gives its error, and the work to time.
    temporary_bytes: int | None = None  # `check` sets these two where only a run can tell.
    result_bytes: int | None = None
    note: str = ""


class Framework(Protocol):
    """A module that can measure the device's ceilings."""

    def matrix_product(self, size: int, dtype: str) -> Work: ...

    def copy(self, size: int) -> Work:
        """Reads `size` bytes, and writes as many."""
