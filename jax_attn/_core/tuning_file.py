"""The file in which `tune` stores its winners. docs/reference/formats.md has the format."""

import contextlib
import fcntl
import functools
import itertools
import json
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from jax_attn._backends.cuda import cache
from jax_attn._problem import Settings
from jax_attn._problem.passes import BACKWARD, FORWARD
from jax_attn._problem.tuning import Candidate, Winner

_FORMAT = 1
_EMPTY = json.dumps({"format": _FORMAT, "devices": {}}).encode()


def path() -> Path:
    """Where the tuning file is, or will be."""
    chosen = os.environ.get("JAX_ATTN_TUNING_FILE")
    return Path(chosen).expanduser() if chosen else cache.folder() / "tuning.json"


def load() -> tuple[Winner, ...]:
    """A file that cannot be read counts as empty, with one warning."""
    try:
        file = path()
        status = file.stat()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home folder.
        return ()
    return _load(file, status.st_ino, status.st_mtime_ns, status.st_size)


def require_writable() -> None:
    """Raises if the file cannot be written, so that `tune` fails before it measures."""
    try:
        file = path().resolve()
        if file.exists():
            if not file.is_file():
                raise OSError(f"{file} is not a regular file")
            file.open("r+b").close()
        with _locked(file):
            tempfile.TemporaryFile(dir=file.parent).close()
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"jax_attn cannot write the tuning file: {error}. Set JAX_ATTN_TUNING_FILE to a file in a writable folder."
        ) from None


def store(winners: Iterable[Winner]) -> None:
    """Adds the winners, replacing those of the same passes. All else stays, and a damaged file is set aside."""
    file = path().resolve()  # Writers that reach one file through different links must share a lock.
    with _locked(file):
        try:
            earlier = file.read_bytes()
            winners_in(earlier)
        except FileNotFoundError:
            earlier = _EMPTY
        except (ValueError, RecursionError) as error:
            _set_aside(file, error)
            earlier = _EMPTY
        cache.write_atomically(file, text_of(winners, earlier).encode())
    _load.cache_clear()


@contextlib.contextmanager
def _locked(file: Path) -> Iterator[None]:
    """Keeps other writers waiting. The lock is a file of its own, since each write replaces `file`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.with_name(f"{file.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _set_aside(file: Path, error: Exception) -> None:
    kept, numbers = file.with_name(f"{file.name}.unread"), itertools.count(2)
    while os.path.lexists(kept):
        kept = file.with_name(f"{file.name}.unread.{next(numbers)}")
    file.rename(kept)
    print(f"{file} is damaged or in a newer format: {error}. It was renamed to {kept}")


def text_of(winners: Iterable[Winner], earlier: bytes = _EMPTY) -> str:
    """The valid file `earlier`, with the winners added. A later winner replaces an earlier one for the same pass."""
    content = json.loads(earlier)
    for device, call, pass_name, (implementation, settings) in winners:
        passes = content["devices"].setdefault(device, {}).setdefault(call, {})
        passes[pass_name] = {"implementation": implementation, "settings": dict(settings)}
    return json.dumps(content, indent=1)


def winners_in(text: str | bytes) -> tuple[Winner, ...]:
    """Raises ValueError if the text is not of this format. Bytes may begin with a byte order mark."""
    match json.loads(text):
        case {"format": int(number), "devices": devices} if number == _FORMAT:
            return tuple(
                _winner(device, call, pass_name, entry)
                for device, calls in _items(devices)
                for call, passes in _items(calls)
                for pass_name, entry in _items(passes)
            )
    raise ValueError(f'it needs "format": {_FORMAT} and "devices"')


def _items(content: object) -> Iterable[tuple[str, object]]:
    if not isinstance(content, dict):
        raise ValueError(f"it has {content!r:.40} in place of an object")
    return content.items()


def _winner(device: str, call: str, pass_name: str, entry: object) -> Winner:
    match entry:
        case {"implementation": str(name), "settings": dict(settings)} if pass_name in (FORWARD.name, BACKWARD.name):
            if all(isinstance(value, int | str) for value in settings.values()):
                return Winner(device, call, pass_name, Candidate(name, Settings.create(**settings)))
    raise ValueError(f"it has no valid winner under {pass_name!r} for {call!r}")


@functools.lru_cache(maxsize=1)
def _load(file: Path, *version: int) -> tuple[Winner, ...]:
    try:
        return winners_in(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        warnings.warn(
            f"jax_attn ignores the tuning file {file}, which is unreadable, damaged or in a newer format: "
            f"{error}. Calls run untuned. Delete it, or run `jax_attn.tune` again.",
            stacklevel=1,
        )
        return ()
