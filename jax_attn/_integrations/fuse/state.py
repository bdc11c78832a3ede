"""Lets a function that updates NNX or Keras state be traced, and applies the updates after it has run."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax

# Takes a function without arguments, and returns its result, as computed by the rewritten program.
Run = Callable[[Callable[[], Any]], Any]


def call_with_state(run: Run, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any], writes: bool) -> Any:
    """Calls `function` through `run`. Its models are those that are it, or that are its or its arguments' leaves."""
    as_tree = (_as_tree(function), args, kwargs)
    nnx, keras = sys.modules.get("flax.nnx"), sys.modules.get("keras")

    def is_nnx(x: object) -> bool:
        return bool(nnx and isinstance(x, nnx.Pytree | nnx.Variable))

    leaves, tree = jax.tree.flatten(as_tree, is_nnx)
    models = {at: x for at, x in enumerate(leaves) if is_nnx(x)}
    layers = [x for x in leaves if keras and isinstance(x, keras.Layer)]

    def call(copies: dict[int, object]) -> Any:
        given = [copies.get(at, x) for at, x in enumerate(leaves)]
        function, args, kwargs = arguments = jax.tree.unflatten(tree, given)
        result = function(*args, **kwargs)
        after, tree_after = jax.tree.flatten(arguments, is_nnx)
        if (tree_after, list(map(id, after))) != (tree, list(map(id, given))):
            raise TypeError(
                "The function that was given to `fuse` changes a list or a dict among its arguments, and the change "
                "would be lost. Return the new values instead, as you would under `jax.jit`."
            )
        return result

    if layers:
        run = functools.partial(_with_keras_state, run, layers, writes)
    return _with_nnx_state(run, models, writes, call) if models else run(lambda: call({}))


def _as_tree(function: Callable[..., Any]) -> Callable[..., Any]:
    """A pytree that calls `function`. Among its leaves is the function itself, or the object that it is bound to."""
    if inspect.ismethod(function):
        return jax.tree_util.Partial(function.__func__, function.__self__)
    if isinstance(function, functools.partial):
        return jax.tree_util.Partial(_call, _as_tree(function.func), *function.args, **function.keywords)
    return function


def _call(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    return function(*args, **kwargs)


def _with_nnx_state(run: Run, models: dict[int, object], writes: bool, call: Callable[[dict], Any]) -> Any:
    """Calls the function on copies of the models, since NNX allows no update from within another trace."""
    from flax import nnx

    def on_copies() -> tuple[Any, Any, Any]:
        """Returns the result, and either the copies' new structure and whole state, or None and what has changed."""
        with nnx.merge_context(tag, True) as inner:
            copies = inner.merge(graph, state)
        structure, before = nnx.graphdef(copies), _array_ids(nnx.to_flat_state(nnx.state(copies)))
        result = call(copies)
        if nnx.graphdef(copies) != structure:
            with nnx.split_context(tag) as splitter:
                return result, *splitter.split(copies)
        after = nnx.to_flat_state(nnx.state(copies))
        changed = {path for path, ids in _array_ids(after).items() if ids != before[path]}
        return result, None, nnx.from_flat_state([(path, x) for path, x in after if path in changed])

    with nnx.update_context(tag := object()):
        with nnx.split_context(tag) as outer:
            graph, state = outer.split(models)
        result, new_graph, new_state = run(on_copies)
        if writes and new_graph:
            with nnx.merge_context(tag, False) as merger:
                merger.merge(new_graph, new_state)
        elif writes:
            nnx.update(models, new_state)
    return result


def _array_ids(flat_state: Iterable[tuple[tuple, object]]) -> dict[tuple, list[int]]:
    return {path: list(map(id, jax.tree.leaves(x))) for path, x in flat_state}


def _with_keras_state(run: Run, layers: list[Any], writes: bool, function: Callable[[], Any]) -> Any:
    """Keras's variables are assigned while the function is traced. So they are put back, and assigned afterwards."""
    changed: list[Any] = []

    def and_updates() -> tuple[Any, list[jax.Array]]:
        before = {id(each): each.value for layer in layers for each in layer.variables}
        try:
            result = function()
            return result, [each.value for each in _changed(layers, before)]
        finally:
            changed.extend(_changed(layers, before))
            for each in changed:
                if id(each) in before:
                    each.assign(before[id(each)])

    result, values = run(and_updates)
    for variable, value in zip(changed, values, strict=True) if writes else ():
        variable.assign(value)
    return result


def _changed(layers: list[Any], before: dict[int, jax.Array]) -> list[Any]:
    return [each for layer in layers for each in layer.variables if each.value is not before.get(id(each))]
