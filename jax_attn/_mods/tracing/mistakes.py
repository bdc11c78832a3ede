"""Turns an error in a user's function into one that gives their line, and what to write instead."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

_LIBRARIES = tuple(Path(each).parent for each in (jax.__file__, np.__file__, Path(__file__).parents[1]))

# JAX's errors for Python that needs the value of a tracer: what was done, and the remedy. Subclasses come first.
_MISTAKES: dict[type[Exception], str] = {
    jax.errors.TracerBoolConversionError: (
        "asks for the truth of a traced value. Write `&`, `|`, `~` and `jnp.where` in place of `and`, `or`, `not` and "
        "`if`, with each comparison in its own parentheses: `(a < b) & (b < c)`. Write `jnp.minimum`, `jnp.maximum`, "
        "`jnp.any`, `jnp.all` and `jnp.isin` in place of `min`, `max`, `any`, `all` and `in`"
    ),
    jax.errors.TracerArrayConversionError: (
        "gives a traced value to NumPy. Wrap a NumPy array in `jnp.asarray` before you index it, and call `jnp` "
        "functions in place of `np` ones"
    ),
    jax.errors.TracerIntegerConversionError: (
        "uses a traced value as a Python integer. Wrap a list or a tuple in `jnp.asarray` before you index it. "
        "Sizes and the bounds of a `range` cannot depend on the function's arguments"
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        "indexes by a traced boolean. Write `jnp.where`, or cast the index to an integer"
    ),
    jax.errors.ConcretizationTypeError: (
        "needs a traced value as a Python number. Write `.astype` in place of `int`, `float` and `.item()`, and call "
        "`jnp` functions in place of `math` ones. Sizes cannot depend on the function's arguments"
    ),
}


@contextlib.contextmanager
def explain_errors(argument: str) -> Iterator[None]:
    """Wraps the call of the user's function, which was passed as `argument`."""
    try:
        yield
    except Exception as error:
        if mistake := _diagnose(error):
            raise TypeError(f"`{argument}` {mistake}.{_users_line(error)}") from None
        note = f"This was raised while `{argument}` was traced, with scalars for its arguments."
        if type(error).__name__ == "ShardingTypeError":
            note += " JAX cannot index an array along an Explicit mesh axis: close over `jax.reshard(x, jax.P())`."
        error.add_note(note + _users_line(error))
        raise


def _diagnose(error: Exception) -> str | None:
    text = str(error)  # Python and JAX have no error types for these two. The text selects only the advice.
    if isinstance(error, TypeError) and "unhashable" in text and "Tracer" in text:
        return "looks a traced value up in a dict or a set. Index an array, or write `jnp.isin` in place of `in`"
    if isinstance(error, IndexError) and "slice" in text.lower() and "static" in text:
        return "slices between traced bounds. Write `jax.lax.dynamic_slice`, or `jnp.where` over the whole axis"
    return next((mistake for error_type, mistake in _MISTAKES.items() if isinstance(error, error_type)), None)


def _users_line(error: Exception) -> str:
    """The innermost line of the user's own code, as a traceback shows it."""
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, _LIBRARIES))]
    return "".join(f"\n  {frame.filename}:{frame.lineno}, in {frame.name}\n    {frame.line}" for frame in users[-1:])
