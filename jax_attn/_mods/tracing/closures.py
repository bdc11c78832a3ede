"""Splits a Python function into a hashable description and the JAX arrays that it reads, and rebuilds it from them.

Tracing a small function takes longer than attention over a short sequence, so an eager call reuses an earlier trace.
But the function's globals, its closed-over variables and their attributes may have changed since. So the trace is made
of a rebuilt function, which can reach nothing that its description does not list, and raises if it tries.
"""

import collections
import dis
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_BUILTINS = (abs, all, any, bool, divmod, enumerate, float, int, len, max, min, pow, range, round, sum, tuple, zip)
# The first reads a file. The others answer for any object, and so would for a `_StandIn`.
_NOT_PURE = ("load", "isscalar", "iterable")
_SCALARS = (bool, int, float, str, type(None))
# Instructions that change what outlives the call, or reach past its variables. The others would let a function go on
# without an error where it meets a `_StandIn`: they begin an exception handler, or test a type.
_REFUSED = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME", "LOAD_NAME"}
_REFUSED |= {"PUSH_EXC_INFO", "MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING"}
_USUAL_LOOKUPS = [kind.__getattribute__ for kind in (object, tuple, type, ModuleType, SimpleNamespace)]
_FIELDS = (MemberDescriptorType, type(vars(collections.namedtuple("Pair", "x y"))["x"]))  # Of slots and named tuples.


class Opaque(Exception):
    """The function may behave otherwise in another call, although nothing that could be listed has changed."""


class _StandIn:
    """Takes the place of an object, a class or a module. It has the attributes that were listed, and no behaviour."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise Opaque

    __bool__ = __eq__ = __hash__ = __str__ = __array__ = _refuse


def describe(function: object) -> tuple[tuple, list[Array]]:
    """Two functions with equal descriptions compute the same from their arrays, if they run. Raises `Opaque`."""
    arrays, numbers, visited = list[Array](), dict[int, int](), set[tuple[int, tuple[str, ...]]]()
    alive = []  # No `id` may be used again.

    def of_named(pairs: Iterable[tuple[str, object]], attributes: tuple[str, ...]) -> Hashable:
        return tuple((name, visit(value, attributes)) for name, value in pairs)

    def visit(x: object, attributes: tuple[str, ...]) -> tuple:
        """`attributes` are the names that the function which holds `x` looks up, on any object."""
        if type(x) in _SCALARS or isinstance(x, np.number | np.bool_ | np.dtype):
            return "constant", x, type(x), str(x)  # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
        if id(x) in _pure_functions():
            return "library", id(x)
        is_first, number = id(x) not in numbers, numbers.setdefault(id(x), len(numbers))
        alive.append(x)
        if type(x) is tuple:
            return "tuple", number, *(visit(each, attributes) for each in x)
        if not isinstance(x, FunctionType | MethodType | functools.partial | Array):
            found = () if (id(x), attributes) in visited else _stored_attributes(x, attributes)
            visited.add((id(x), attributes))
            return "object", number, of_named(found, attributes)
        if not is_first:
            return "repeated", number
        if isinstance(x, Array):
            arrays.append(x)
            return "array", number, len(arrays) - 1
        if isinstance(x, FunctionType):
            cells, variables = _variables_of(x)
            own, keywords = _names_in(x.__code__).attributes, (x.__kwdefaults__ or {}).items()
            parts = visit(cells, own), of_named(variables, own), visit(x.__defaults__, own), of_named(keywords, own)
            return "function", number, x.__code__, *parts
        bound = functools.partial(x.__func__, x.__self__) if isinstance(x, MethodType) else x
        if type(bound) is not functools.partial:
            raise Opaque
        own = _names_in(bound.func.__code__).attributes if isinstance(bound.func, FunctionType) else ()
        return "partial", number, visit(bound.func, ()), visit(bound.args, own), of_named(bound.keywords.items(), own)

    return visit(function, ()), arrays


def rebuild(description: tuple, arrays: Sequence[Array]) -> Callable[..., object]:
    """The function that was described, with these arrays."""
    objects = dict[int, object]()

    def build(part: tuple) -> Any:
        match part:
            case "constant", value, *_:
                return value
            case "library", identity:
                return _pure_functions()[identity]
            case "tuple", number, *items:
                objects.setdefault(number, tuple(map(build, items)))
            case "object", number, attributes:
                vars(objects.setdefault(number, _StandIn())).update(build_named(attributes))
            case "array", number, index:
                objects[number] = arrays[index]
            case "partial", number, function, arguments, keywords:
                objects[number] = functools.partial(build(function), *build(arguments), **build_named(keywords))
            case "function", number, code, contents, variables, defaults, keyword_defaults:
                # It exists before its variables are built, since they may refer back to it.
                cells = tuple(CellType() for _ in code.co_freevars)
                function = objects[number] = FunctionType(code, {"__builtins__": {}}, closure=cells)
                for cell, content in zip(cells, build(contents), strict=True):
                    cell.cell_contents = content
                function.__globals__.update(build_named(variables))
                function.__defaults__, function.__kwdefaults__ = build(defaults), build_named(keyword_defaults)
        return objects[part[1]]

    def build_named(pairs: Iterable[tuple[str, tuple]]) -> dict[str, object]:
        return {name: build(part) for name, part in pairs}

    return build(description)


class _Names(NamedTuple):
    variables: tuple[str, ...]  # Globals and builtins.
    attributes: tuple[str, ...]


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> _Names:
    """What the code reads, with the functions that it defines."""
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    variables, attributes = ({name for names in inner for name in names[kind]} for kind in range(2))
    for each in dis.get_instructions(code):
        is_nonlocal = each.opname in ("STORE_DEREF", "DELETE_DEREF") and each.argval in code.co_freevars
        if each.opname in _REFUSED or is_nonlocal:
            raise Opaque
        if each.opcode in dis.hasname:
            (variables if each.opname == "LOAD_GLOBAL" else attributes).add(each.argval)
    if any(name.startswith("__") or hasattr(_StandIn, name) for name in attributes):
        raise Opaque
    return _Names(tuple(sorted(variables)), tuple(sorted(attributes)))


def _variables_of(function: FunctionType) -> tuple[tuple[object, ...], list[tuple[str, object]]]:
    """The values in its closure, and the globals and builtins that it reads."""
    if str(function.__module__).partition(".")[0] in ("jax", "numpy"):  # The search would be long, and in vain.
        raise Opaque
    # mypy knows `__builtins__` in a fresh run, but not when it reads its cache.
    builtins = function.__builtins__  # type: ignore[attr-defined, unused-ignore]
    found = collections.ChainMap(function.__globals__, builtins)
    try:
        cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
        return cells, [(name, found[name]) for name in _names_in(function.__code__).variables]
    except (KeyError, ValueError):  # A variable has no value yet.
        raise Opaque from None


def _stored_attributes(x: object, names: Sequence[str]) -> Iterator[tuple[str, object]]:
    """Those that can be read without running any of the object's code, which leaves out properties and methods."""
    if type(x).__getattribute__ not in _USUAL_LOOKUPS or (isinstance(x, type) and type(x) is not type):
        raise Opaque
    own = {} if isinstance(x, type) else getattr(x, "__dict__", {})
    classes = [vars(each) for each in (x if isinstance(x, type) else type(x)).__mro__]
    for name in names:
        inherited = [members[name] for members in classes if name in members][:1]
        if inherited and hasattr(type(inherited[0]), "__get__"):
            if isinstance(inherited[0], _FIELDS) and hasattr(x, name):
                yield name, getattr(x, name)
        elif name in own or inherited:
            yield name, getattr(x, name)


@functools.cache
def _pure_functions() -> dict[int, object]:
    """By its `id`, each function or type of the libraries whose result follows from its arguments."""
    members = [pair for module in (jnp, jax.lax, jax.nn, math) for pair in vars(module).items()]
    found = [x for name, x in members if callable(x) and not name.startswith("_") and name not in _NOT_PURE]
    found += [*(x for x in vars(np).values() if isinstance(x, np.ufunc)), *np.sctypeDict.values()]
    return {id(x): x for x in (*_BUILTINS, *found)}
