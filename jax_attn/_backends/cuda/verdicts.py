"""The result of verifying each kernel, stored in the kernel cache for each model of GPU and driver version."""

import enum
import functools
import hashlib
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import jax

from jax_attn._backends.cuda import cache, driver
from jax_attn._backends.cuda.gpus import capability_of_device

HANG_SECONDS = 60  # A healthy check runs for milliseconds, and under a sanitizer for seconds.


class Outcome(enum.Enum):
    PASSED = "passed"
    WRONG = "wrong"
    CRASHED = "crashed"  # It hung, broke the CUDA context, or ended the process.
    REFUSED = "refused"  # The driver or cuDNN would not launch it.
    UNCHECKED = "unchecked"  # The check itself could not run.
    RUNNING = "running"  # Stored ahead of the launch, in case the process does not survive it.


class Verdict(NamedTuple):
    kernel: str
    outcome: Outcome
    detail: str = ""  # The rest of a sentence that begins with the kernel's name.

    @property
    def is_veto(self) -> bool:
        return self.outcome in (Outcome.WRONG, Outcome.CRASHED, Outcome.REFUSED)

    @property
    def is_final(self) -> bool:
        """Whether later processes trust it. Other outcomes may be due to a busy GPU, so they check again."""
        return self.outcome in (Outcome.PASSED, Outcome.WRONG, Outcome.CRASHED)

    def __str__(self) -> str:
        return f"{self.kernel} {self.detail}"


def is_enabled() -> bool:
    setting = os.environ.get("JAX_ATTN_VERIFY") or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"JAX_ATTN_VERIFY must be 0 or 1, got {setting!r}. Unset it to verify kernels at first use.")
    return setting == "1"


def gpu_to_verify_on(capability: int | None = None) -> jax.Device | None:
    """One of this process's GPUs with that compute capability, or None.

    Lowering does not reveal which GPU the call will run on. A GPU that is already in use is preferred, since the first
    allocation on any other would make JAX reserve most of its memory.
    """
    try:
        gpus = jax.local_devices(backend="cuda")
    except RuntimeError:
        return None

    def preference(gpu: jax.Device) -> tuple[bool, bool]:
        is_default = gpu == jax.config.jax_default_device  # type: ignore[attr-defined]
        return is_default, bool((gpu.memory_stats() or {}).get("peak_bytes_in_use"))

    matching = (gpu for gpu in gpus if capability in (None, capability_of_device(gpu)))
    return max(matching, key=preference, default=None)


class VerdictStore:
    """The stored verdicts for one GPU and driver. If the folder is unusable, every process checks again."""

    def __init__(self, gpu: jax.Device) -> None:
        self.machine = f"{gpu.device_kind}, driver {driver.release()}"
        self._folder = Path("verdicts", re.sub(r"[^\w.]+", "-", self.machine).strip("-"))

    def path_of(self, digest: str) -> Path:
        """The path of a kernel's verdict, relative to the kernel cache's folder."""
        return self._folder / digest

    def load(self, digest: str) -> Verdict | None:
        if (payload := cache.load(str(self.path_of(digest)))) is None:
            return None
        kernel, outcome, detail = json.loads(payload)
        return Verdict(kernel, Outcome(outcome), detail)

    def store(self, digest: str, verdict: Verdict) -> None:
        """Stores a verdict, unless it is not final and another process has meanwhile stored a final one."""
        if verdict.is_final or not ((stored := self.load(digest)) and stored.is_final):
            content = [verdict.kernel, verdict.outcome.value, verdict.detail]
            cache.store(str(self.path_of(digest)), json.dumps(content).encode())

    def all(self) -> dict[str, Verdict]:
        """Every stored verdict, by the kernel's digest."""
        return {digest: verdict for digest in cache.keys_in(self._folder) if (verdict := self.load(digest))}


@functools.cache
def fingerprint() -> str:
    """A hash of the GPU, the driver and the vetoes, so that JAX's persistent cache never returns a vetoed kernel."""
    gpu = gpu_to_verify_on()
    if gpu is None or not is_enabled():
        return "unverified"
    store = VerdictStore(gpu)
    vetoed = [digest for digest, verdict in store.all().items() if verdict.is_veto and verdict.is_final]
    return hashlib.sha256(repr((store.machine, vetoed)).encode()).hexdigest()
