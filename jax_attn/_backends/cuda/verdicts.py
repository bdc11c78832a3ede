"""What verification has found of each kernel. It is kept in the kernel cache, for one kind of GPU and one driver."""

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
    detail: str = ""  # What follows the kernel's name in a sentence.

    @property
    def is_veto(self) -> bool:
        return self.outcome in (Outcome.WRONG, Outcome.CRASHED, Outcome.REFUSED)

    @property
    def is_final(self) -> bool:
        """The others may be due to a crowded GPU, so the next process checks again."""
        return self.outcome in (Outcome.PASSED, Outcome.WRONG, Outcome.CRASHED)

    def __str__(self) -> str:
        return f"{self.kernel} {self.detail}"


def is_enabled() -> bool:
    setting = os.environ.get("JAX_ATTN_VERIFY") or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"JAX_ATTN_VERIFY must be 0 or 1, got {setting!r}. Unset it to verify kernels at first use.")
    return setting == "1"


def gpu_to_verify_on(capability: int | None = None) -> jax.Device | None:
    """One of this process's GPUs of that architecture, if it has any.

    Lowering does not say which the call is for. One that is in use comes first, since the first allocation on any other
    would make JAX reserve most of its memory.
    """
    try:
        gpus = jax.local_devices(backend="cuda")
    except RuntimeError:
        return None

    def preference(gpu: jax.Device) -> tuple[bool, bool]:
        is_default = gpu == jax.config.jax_default_device  # type: ignore[attr-defined]
        return is_default, bool((gpu.memory_stats() or {}).get("peak_bytes_in_use"))

    able = (gpu for gpu in gpus if capability in (None, capability_of_device(gpu)))
    return max(able, key=preference, default=None)


class VerdictStore:
    """Trouble with the folder only makes every process check again."""

    def __init__(self, gpu: jax.Device) -> None:
        self.machine = f"{gpu.device_kind}, driver {driver.release()}"
        self._folder = Path("verdicts", re.sub(r"[^\w.]+", "-", self.machine).strip("-"))

    def path_of(self, digest: str) -> Path:
        """Relative to the kernel cache's folder."""
        return self._folder / digest

    def load(self, digest: str) -> Verdict | None:
        if (payload := cache.load(str(self.path_of(digest)))) is None:
            return None
        kernel, outcome, detail = json.loads(payload)
        return Verdict(kernel, Outcome(outcome), detail)

    def store(self, digest: str, verdict: Verdict) -> None:
        """Another process may have reached a final verdict meanwhile, which only a final one replaces."""
        if verdict.is_final or not ((stored := self.load(digest)) and stored.is_final):
            content = [verdict.kernel, verdict.outcome.value, verdict.detail]
            cache.store(str(self.path_of(digest)), json.dumps(content).encode())

    def all(self) -> dict[str, Verdict]:
        """By digest."""
        return {digest: verdict for digest in cache.keys_in(self._folder) if (verdict := self.load(digest))}


@functools.cache
def fingerprint() -> str:
    """Of all that could make verification veto here what it passed for a program in JAX's persistent cache."""
    gpu = gpu_to_verify_on()
    if gpu is None or not is_enabled():
        return "unverified"
    store = VerdictStore(gpu)
    vetoed = [digest for digest, verdict in store.all().items() if verdict.is_veto and verdict.is_final]
    return hashlib.sha256(repr((store.machine, vetoed)).encode()).hexdigest()
