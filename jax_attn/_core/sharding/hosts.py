"""Keeps the processes of one job compiling the same program.

XLA shares its autotuning between them under a fingerprint of the program. A process with another program would leave
the others waiting for a day. So what decides the program is settled through JAX's distributed key-value store.
"""

import contextlib
import functools
import hashlib
from pathlib import Path

import jax

from jax_attn._backends.cuda import nvrtc
from jax_attn._core.sharding import jax_internals

_TIMEOUT_MS = 60_000


def are_several() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


def agreed(subject: str, own: str) -> str:
    """The value of the first process to speak on `subject`. So no process waits for another to get here."""
    return _first_value(subject, own) if are_several() else own


@functools.cache
def _first_value(subject: str, own: str) -> str:
    store, key = jax_internals.key_value_store(), f"jax_attn/{subject}"
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another process was first.
        store.key_value_set(key, own)
    return store.blocking_key_value_get(key, _TIMEOUT_MS)


def require_alike(facts: dict[str, str]) -> None:
    for subject, own in facts.items():
        if (theirs := agreed(subject, own)) != own:
            raise RuntimeError(
                f"The processes of this job would compile different programs: {subject} is {own} in process "
                f"{jax.process_index()}, and {theirs} in another. Make it the same on every host."
            )


@functools.cache
def source_digest() -> str:
    """Of the library's Python and CUDA sources."""
    modules = [path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py"))]
    contents = [*modules, *(text.encode() for text in nvrtc.sources().values())]
    return hashlib.sha256(b"".join(hashlib.sha256(content).digest() for content in contents)).hexdigest()
