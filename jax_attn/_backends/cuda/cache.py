"""The disk cache of compiled kernels: one file per entry, safe to share between processes and to delete at any time.

An entry is a checksum followed by its payload. It is written under a temporary name and renamed, so readers see all of
it or nothing, and one that fails its checksum counts as absent. An unusable folder only causes recompilation.
"""

import contextlib
import functools
import hashlib
import logging
import os
import shutil
import uuid
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    """The cache's folder, which need not exist yet."""
    if chosen := os.environ.get("JAX_ATTN_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jax_attn"


def load(key: str) -> bytes | None:
    """The payload stored under `key`, or None if there is none or it is damaged."""
    try:
        entry = (folder() / key).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home folder.
        return None
    checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return payload if checksum == _checksum(key, payload) else None


def store(key: str, payload: bytes) -> None:
    """Stores `payload` under `key`, or logs why it cannot."""
    try:
        write_atomically(folder() / key, _checksum(key, payload) + payload)
    except OSError as error:
        _log_once(f"{folder()}: {error.strerror}")
    except RuntimeError as error:
        _log_once(str(error))


def keys_in(subfolder: Path) -> list[str]:
    """The sorted names of the entries in a subfolder of the cache."""
    try:
        return sorted(path.name for path in (folder() / subfolder).iterdir())
    except (OSError, RuntimeError):
        return []


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old content or the new, and the file keeps its permissions. A symbolic link is replaced."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(content)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            temporary.unlink()


@functools.cache
def _log_once(reason: str) -> None:
    # A log line, not a warning: under `-W error` a warning would fail a call whose result is right.
    logging.getLogger("jax_attn").warning(
        "jax_attn cannot store compiled kernels (%s), so every process will compile them again. "
        "Set JAX_ATTN_CACHE_DIR to a writable folder.",
        reason,
    )
