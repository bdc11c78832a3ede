"""The file in which `tune` stores its winners. docs/tuning.md has the format."""

import functools
import json
import os
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypedDict

from jax_attn._backends.cuda import cache
from jax_attn._problem.tuning import Candidate, Direction, Settings, Winner


class _Entry(TypedDict):
    implementation: str
    settings: dict[str, bool | int | str]


class _Content(TypedDict):
    format: Literal[1]
    devices: dict[str, dict[str, dict[Direction, _Entry]]]  # Then by call.


def path() -> Path:
    """It need not exist yet."""
    chosen = os.environ.get("JAX_ATTN_TUNING_FILE")
    return Path(chosen).expanduser() if chosen else cache.folder() / "tuning.json"


def load() -> tuple[Winner, ...]:
    """A file that cannot be read counts as empty, with one warning."""
    try:
        file = path()
        status = file.stat()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home folder.
        return ()
    return _load(file, status.st_mtime_ns, status.st_size) or ()


def require_writable() -> None:
    """So that `tune` fails before it measures, and never sets aside what is merely out of its reach."""
    try:
        path().parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path().parent).close()
        if path().exists():
            path().open("r+b").close()
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"jax_attn cannot write the tuning file: {error}. Set JAX_ATTN_TUNING_FILE to a file in a writable folder."
        ) from None


def store(winners: Iterable[Winner]) -> None:
    """Adds them, in the place of those for the same passes. A file that cannot be read is set aside."""
    file, earlier = path(), load()
    if file.exists() and _load(file, file.stat().st_mtime_ns, file.stat().st_size) is None:
        file.replace(file.with_name(f"{file.name}.unread"))

    content = _Content(format=1, devices={})
    for device, call, direction, (implementation, settings) in (*earlier, *winners):
        passes = content["devices"].setdefault(device, {}).setdefault(call, {})
        passes[direction] = _Entry(implementation=implementation, settings=dict(settings))
    cache.write_atomically(file, json.dumps(content, indent=1).encode())
    _load.cache_clear()


@functools.lru_cache(maxsize=1)
def _load(file: Path, *version: int) -> tuple[Winner, ...] | None:
    import msgspec  # Here, so that an offline machine with no such file runs without it.

    try:
        content = msgspec.json.decode(file.read_bytes(), type=_Content)
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        warnings.warn(
            f"jax_attn ignores the tuning file {file}, which is unreadable, damaged or from a later release: "
            f"{error}. Calls run untuned. Delete it, or run `jax_attn.tune` again.",
            stacklevel=1,
        )
        return None
    return tuple(
        Winner(device, call, direction, Candidate(entry["implementation"], Settings.of(**entry["settings"])))
        for device, calls in content["devices"].items()
        for call, passes in calls.items()
        for direction, entry in passes.items()
    )
