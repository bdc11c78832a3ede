"""Lets a function that changes NNX or Keras state, or a list or a dict, be traced, and applies its changes later."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

# Takes a function without arguments, and returns its result, as computed by the rewritten program.
Run = Callable[[Callable[[], Any]], Any]
_UNCHANGED = object()


@dataclass(frozen=True)
class _Untraced:
    """Carries any object through the result of a traced function."""

    value: Any


def call_with_state(run: Run, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any], writes: bool) -> Any:
    """Calls `function` through `run`. Its state is whatever can be reached from it and its arguments, as pytrees."""
    arguments = (_as_tree(function), args, dict(kwargs))
    parts = list({id(x): x for x in _parts(arguments)}.values())
    containers, models = [x for x in parts if isinstance(x, dict | list)], [x for x in parts if _is_nnx(x)]
    if (keras := sys.modules.get("keras")) and (layers := [x for x in parts if isinstance(x, keras.Layer)]):
        run = functools.partial(_with_keras_state, run, layers, writes)

    def call(replacements: Mapping[int, object]) -> tuple[Any, list[list | None]]:
        """Returns the result, and the new items of each list or dict that the function has changed."""
        original = list(map(_items, containers))
        try:
            function, args, kwargs = _replaced(arguments, replacements) if replacements else arguments
            before = list(map(_items, containers))
            result = function(*args, **kwargs)
            return result, list(map(_changes, containers, before))
        finally:
            for container, items in zip(containers, original, strict=True):
                _refill(container, items)

    result, changes = _with_nnx_state(run, models, writes, call) if models else run(lambda: call({}))
    for container, change in zip(containers, changes, strict=True):
        if writes and change is not None:
            old = _items(container)
            _refill(container, {key.value: old[key.value] if x is _UNCHANGED else x for key, x in change})
    return result


def _is_nnx(x: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return bool(nnx and isinstance(x, nnx.Pytree | nnx.Variable))


def _children(x: object) -> tuple[list, Any]:
    """One level of a pytree, and its structure."""
    return jax.tree.flatten(x, is_leaf=lambda each: each is not x)


def _parts(x: object) -> Iterator[object]:
    """`x` and all that it holds, down to NNX's objects."""
    yield x
    for child in () if _is_nnx(x) else x.values() if isinstance(x, dict) else _children(x)[0]:
        if child is not x:
            yield from _parts(child)


def _replaced(x: Any, replacements: Mapping[int, object]) -> Any:
    """Replaces parts of `x`, which are given by their ids. Lists and dicts are changed in place."""
    if id(x) in replacements or _is_nnx(x):
        return replacements.get(id(x), x)
    if isinstance(x, dict | list):
        _refill(x, {key: _replaced(item, replacements) for key, item in _items(x).items()})
        return x
    children, structure = _children(x)
    new = [child if child is x else _replaced(child, replacements) for child in children]
    return x if all(map(operator.is_, new, children)) else jax.tree.unflatten(structure, new)


def _items(container: dict | list) -> dict:
    return dict(container if isinstance(container, dict) else enumerate(container))


def _changes(container: dict | list, before: dict) -> list[tuple[_Untraced, object]] | None:
    """None if it still holds the items `before`. Otherwise all of its keys, each with its item if that is new."""
    items = _items(container)
    if list(items) == list(before) and all(map(operator.is_, items.values(), before.values())):
        return None
    return [(_Untraced(key), _UNCHANGED if key in before and x is before[key] else x) for key, x in items.items()]


def _refill(container: dict | list, items: dict) -> None:
    if _changes(container, items) is not None:
        container.clear()
        container.update(items) if isinstance(container, dict) else container.extend(items.values())


def _as_tree(function: Callable[..., Any]) -> Callable[..., Any]:
    """A pytree that calls `function`. Among its leaves is the function itself, or the object that it is bound to."""
    if inspect.ismethod(function):
        return jax.tree_util.Partial(function.__func__, function.__self__)
    if isinstance(function, functools.partial):
        return jax.tree_util.Partial(_call, _as_tree(function.func), *function.args, **function.keywords)
    return function


def _call(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    return function(*args, **kwargs)


def _with_nnx_state(run: Run, models: list[object], writes: bool, call: Callable[[dict], Any]) -> Any:
    """Calls the function on copies of the models, since NNX allows no update from within another trace."""
    from flax import nnx

    def on_copies() -> tuple[Any, Any, Any]:
        """Returns the result, and either the copies' new structure and whole state, or None and what has changed."""
        with nnx.merge_context(tag, True) as inner:
            copies = inner.merge(graph, state)
        structure, before = nnx.graphdef(copies), _array_ids(nnx.to_flat_state(nnx.state(copies)))
        result = call(dict(zip(map(id, models), copies, strict=True)))
        result = _replaced(result, {id(copy): _Untraced(model) for copy, model in zip(copies, models, strict=True)})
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
    originals = (x for x in _parts(result) if isinstance(x, _Untraced) and _is_nnx(x.value))
    return _replaced(result, {id(x): x.value for x in originals})


def _array_ids(flat_state: Iterable[tuple[tuple, object]]) -> dict[tuple, list[int]]:
    return {path: list(map(id, jax.tree.leaves(x))) for path, x in flat_state}


def _with_keras_state(run: Run, layers: list[Any], writes: bool, function: Callable[[], Any]) -> Any:
    """Keras's variables are assigned while the function is traced. So they are put back, and assigned afterwards."""
    changed: list[Any] = []

    def and_updates() -> tuple[Any, list[jax.Array], list[jax.Array | None]]:
        before = {id(each): each.value for layer in layers for each in layer.variables}
        try:
            result = function()
            return result, [each.value for each in _changed(layers, before)], _keras_masks(_maskable(result))
        finally:
            changed.extend(_changed(layers, before))
            for each in changed:
                if id(each) in before:
                    each.assign(before[id(each)])

    result, values, masks = run(and_updates)
    if writes:
        for variable, value in zip(changed, values, strict=True):
            variable.assign(value)
        if any(mask is not None for mask in masks):
            _keras_identity(lambda arrays: arrays, mask=lambda *_: masks)(_maskable(result))
    return result


def _maskable(result: object) -> list[jax.Array]:
    arrays = (x for x in jax.tree.leaves(result) if isinstance(x, jax.Array))
    return [x for x in arrays if x.ndim > 1 and jnp.issubdtype(x.dtype, jnp.floating)]


def _keras_masks(arrays: list[jax.Array]) -> list[jax.Array | None]:
    """The padding mask that Keras has attached to each array, for the layer that gets it next."""
    masks: list[jax.Array | None] = []

    def note_masks(arrays: list[jax.Array], mask: list[jax.Array | None] | None = None) -> list[jax.Array]:
        masks.extend(mask or ())
        return arrays

    if arrays:
        _keras_identity(note_masks, mask=lambda _, given: given)(arrays)
    return masks


def _keras_identity(function: Callable[..., list[jax.Array]], mask: Callable[..., object]) -> Callable[..., object]:
    """A layer is Keras's only public way to read or attach a mask."""
    return sys.modules["keras"].layers.Lambda(function, mask=mask, autocast=False, name="jax_attn_masks")


def _changed(layers: list[Any], before: dict[int, jax.Array]) -> list[Any]:
    return [each for layer in layers for each in layer.variables if each.value is not before.get(id(each))]
