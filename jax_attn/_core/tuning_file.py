"""The file in which `tune` stores its winners. docs/tuning.md has the format."""

import functools
import json
import os
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jax_attn._backends.cuda import cache
from jax_attn._problem.tuning import DIRECTIONS, Candidate, Settings, Winner

_FORMAT = 1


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

    cache.write_atomically(file, text_of([*earlier, *winners]).encode())
    _load.cache_clear()


def text_of(winners: Iterable[Winner]) -> str:
    """A later winner replaces an earlier one for the same pass."""
    devices: dict[str, Any] = {}
    for device, call, direction, (implementation, settings) in winners:
        passes = devices.setdefault(device, {}).setdefault(call, {})
        passes[direction] = {"implementation": implementation, "settings": dict(settings)}
    return json.dumps({"format": _FORMAT, "devices": devices}, indent=1)


def winners_in(text: str | bytes) -> tuple[Winner, ...]:
    """Raises ValueError if the text is not of this format."""
    match json.loads(text):
        case {"format": int(number), "devices": devices} if number == _FORMAT:
            return tuple(
                _winner(device, call, direction, entry)
                for device, calls in _items(devices)
                for call, passes in _items(calls)
                for direction, entry in _items(passes)
            )
    raise ValueError(f'it needs "format": {_FORMAT} and "devices"')


def _items(content: Any) -> Iterable[tuple[str, Any]]:
    if not isinstance(content, dict):
        raise ValueError(f"it has {content!r:.40} in place of an object")
    return content.items()


def _winner(device: str, call: str, direction: Any, entry: Any) -> Winner:
    match entry:
        case {"implementation": str(name), "settings": dict(settings)} if direction in DIRECTIONS:
            if all(isinstance(value, int | str) for value in settings.values()):
                return Winner(device, call, direction, Candidate(name, Settings.of(**settings)))
    raise ValueError(f"it has no valid winner under {direction!r} for {call!r}")


@functools.lru_cache(maxsize=1)
def _load(file: Path, *version: int) -> tuple[Winner, ...] | None:
    try:
        return winners_in(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        warnings.warn(
            f"jax_attn ignores the tuning file {file}, which is unreadable, damaged or from a later release: "
            f"{error}. Calls run untuned. Delete it, or run `jax_attn.tune` again.",
            stacklevel=1,
        )
        return None
