"""Goes through a function's jaxpr, leaves to XLA all that does not mix queries and keys, and makes steps of the rest.

A value here is one of:

- an `Outside`, of any shape;
- the number of a step;
- a vector, as a NumPy array of such scalars;
- a `View` of a table, which becomes one of those only when something other than a further index needs it.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util

from jax_attn._mods.program.builder import CALLS, IDENTITIES, WITH_RULES, Builder, Equation, Unsupported, kind_of
from jax_attn._mods.program.steps import dtype_of
from jax_attn._mods.tracing import vectors, wide
from jax_attn._mods.tracing.equations import result_of
from jax_attn._mods.tracing.guards import guarded
from jax_attn._mods.tracing.outside import POSITIONS, Frame, Outside, clamped
from jax_attn._mods.tracing.rules import CustomRules
from jax_attn._mods.tracing.views import View, indexed

_PLAIN_NUMBERS = (0, 1, -1, np.inf, -np.inf)  # Others are operands, so that another value needs no other kernel.
_MOST_ENTRIES = 2**31 - 1


class Splitter(Builder):
    def __init__(self, name: str, frame: Frame, floats: np.dtype, has_diagonals: bool) -> None:
        super().__init__()
        self._name, self._frame, self._floats, self._has_diagonals = name, frame, floats, has_diagonals
        self.operands: dict[Outside, str] = {}
        self.line = ""  # In the user's code, of the equation at hand.
        self._is_in_library = False
        self._rules = CustomRules(self, are_followed=name == "score_mod")
        self._taken: list[int] = []  # For each `cond` around the equation at hand, whether its branch is the one.

    def constant(self, value: Any) -> Outside:
        return self._frame.constant(value)

    def as_step(self, value: Any) -> int:
        """In a branch of a `cond`, a gradient passes only where that is taken."""
        step = self._read(value)
        if self.steps[step].kind == "float" and self.steps[step].operation != "literal" and self._name == "score_mod":
            for is_taken in self._taken:
                step = self.emit("select", "float", is_taken, step, self.emit("stop_gradient", "float", step))
        return step

    def _read(self, value: Any) -> int:
        value = self._resolved(value)
        if not isinstance(value, Outside):
            return value
        if value.literal is not None and value.literal in _PLAIN_NUMBERS:
            return self.literal(value.literal, kind_of(value.dtype))
        assert value.side
        return self.emit(value.side, kind_of(value.dtype), detail=self._operand(value))

    def equation(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if not self._is_in_library:
            self.line = source_info_util.summarize(equation.source_info)
        if name in IDENTITIES:
            return inputs
        if self._divides_heads(equation, inputs):
            return [replace(self.within(equation.params["jaxpr"], *inputs)[0], heads_alike=int(inputs[1].literal))]
        if name in CALLS:
            return self.within(equation.params[CALLS[name]], *inputs)
        if equation.effects:
            raise Unsupported(f"`{name}`, which has a side effect")
        is_short_table = name in ("dynamic_slice", "gather") and isinstance(inputs[0], np.ndarray)
        if is_short_table and all(isinstance(each, Outside) for each in inputs[0].flat):
            inputs = [self._packed(inputs[0], equation.invars[0].aval), *inputs[1:]]
        if view := indexed(equation, inputs, self.elements, self.constant):
            return [view]

        inputs = list(map(self._resolved, inputs))
        is_unrolled = not any(isinstance(each, Outside) and each.shape for each in inputs)
        if name in vectors.REARRANGING and is_unrolled and vectors.are_short(equation.outvars):
            return vectors.rearranged(equation, list(map(self.elements, inputs)))
        if (outside := self._left_outside(equation, inputs)) is not None:
            return outside

        if name in WITH_RULES:
            return self._rules.in_kernel(equation, inputs)
        if name == "cond":
            return self._one_branch(equation, *inputs)
        if not vectors.can_be_unrolled([*equation.invars, *equation.outvars]):
            raise Unsupported(f"`{name}` of arrays with more than {vectors.LONGEST:,} elements")
        elements, dtype = list(map(self.elements, inputs)), equation.outvars[0].aval.dtype
        if name in vectors.REARRANGING:
            return vectors.rearranged(equation, elements)
        if name == "dot_general":
            return [vectors.contracted(equation, elements, functools.partial(self._dot, dtype))]
        if name in vectors.REDUCTIONS:
            return [vectors.reduced(equation, elements[0], lambda combine, *two: self._apply(combine, dtype, *two))]
        return [vectors.each(lambda *each: self.elementwise(equation, list(each)), elements)]

    def _dot(self, dtype: np.dtype, pairs: Iterable[tuple[Any, Any]]) -> int:
        """Floats are rounded once, at the end."""
        kind = kind_of(dtype)
        multiply, add = ("and", "or") if kind == "bool" else ("mul", "add")
        products = (
            self.emit(multiply, kind, *(self.emit("convert", kind, self.as_step(each)) for each in pair))
            for pair in pairs
        )
        return self._narrowed(functools.reduce(functools.partial(self.emit, add, kind), products), dtype)

    def _one_branch(self, equation: Equation, index: Any, *inputs: Any) -> list[Any]:
        """All are computed."""
        branches = []
        for number, branch in enumerate(equation.params["branches"]):
            self._taken.append(self.emit("eq", "bool", self._read(index), self.literal(number, "int")))
            branches.append(self.within(branch, *inputs))
            self._taken.pop()
        types = [[_scalar(np.int32), *[var.aval] * len(branches)] for var in equation.outvars]
        return [self.call(lax.select_n, own, index, *cases)[0] for own, *cases in zip(types, *branches, strict=True)]

    def elementwise(self, equation: Equation, inputs: list[Any]) -> Any:
        name, dtype = equation.primitive.name, equation.invars[0].aval.dtype
        if not (wide.is_split(name, dtype, self._floats) and all(isinstance(x, Outside) for x in inputs)):
            return super().elementwise(equation, inputs)
        word = _scalar(wide.word_dtype(dtype))
        words = [self._frame.each(part, word, [x]) for x in inputs for part in (wide.high_word, wide.low_word)]
        return self.call(wide.by_words(name), [word] * 4, *words)[0]

    def within(self, jaxpr: Any, *inputs: Any) -> list[Any]:
        """JAX's own functions were traced for some earlier caller, whose line they keep."""
        with self._in_library(_is_from_jax(jaxpr)):
            return self.run(jaxpr, *inputs)

    def call(self, function: Callable[..., Any], types: Sequence[Any], *inputs: Any) -> list[Any]:
        with self._in_library(True):
            return super().call(function, types, *inputs)

    @contextlib.contextmanager
    def _in_library(self, enters: bool) -> Iterator[None]:
        before, self._is_in_library = self._is_in_library, self._is_in_library or enters
        try:
            yield
        finally:
            self._is_in_library = before

    # What XLA computes.

    def _left_outside(self, equation: Equation, inputs: list[Any]) -> list[Any] | None:
        """The equation's results, if they do not mix queries and keys."""
        if not all(isinstance(each, Outside) for value in inputs for each in np.ravel(np.array(value, object))):
            return None
        name, frame = equation.primitive.name, self._frame
        inputs = [self._packed(value, var.aval) for value, var in zip(inputs, equation.invars, strict=True)]
        literals = [each.literal for each in inputs]

        # Indexing tests whether an index is negative. With that settled, `batch` and `head` reach a table as they are.
        if name == "lt" and literals[1] == 0 and inputs[0] in (frame.arguments["batch"], frame.arguments["head"]):
            return [self.constant(np.array(False))]
        if name == "select_n" and literals[0] is not None and equation.invars[0].aval.dtype == np.bool_:
            return [inputs[1 + int(literals[0])]]
        if name == "convert_element_type" and inputs[0].dtype == equation.outvars[0].aval.dtype:
            return inputs

        known = {} if (shift := self._shift_of(name, inputs)) is None else {"shift": shift}

        def result(number: int, var: Any) -> Outside:
            operation = functools.partial(result_of, equation, number)
            if name in WITH_RULES:
                return frame.each(self._rules.outside(equation, operation, inputs), var.aval, inputs, **known)
            return frame.each(guarded(equation, operation, inputs), var.aval, inputs, **known)

        results = list(itertools.starmap(result, enumerate(equation.outvars)))
        return results if all(map(self._is_separable, results)) else None

    def _divides_heads(self, equation: Equation, inputs: list[Any]) -> bool:
        """Whether it is `head // n` for a known n, which is how a function finds a query's key head."""
        if equation.primitive.name != "jit" or equation.params["name"] != "floor_divide":
            return False
        divisor = getattr(inputs[-1], "literal", None)
        is_of_head = _is_from_jax(equation.params["jaxpr"]) and inputs[0] is self._frame.arguments["head"]
        return is_of_head and isinstance(divisor, np.integer) and bool(divisor > 0)

    def _shift_of(self, name: str, inputs: list[Outside]) -> int | None:
        """Only by rules that hold exactly, also where integers wrap around."""
        if name in wide.COMPARISONS and set(inputs) == {self._frame.arguments[each] for each in POSITIONS}:
            return 0
        if not inputs or any(each.shift is None or each.dtype != np.int32 for each in inputs):
            return None
        a, b = inputs[0], inputs[-1]
        assert a.shift is not None and b.shift is not None
        if name == "mul" and (a.literal is not None or b.literal is not None):
            return int(b.literal) * a.shift if a.literal is None else int(a.literal) * b.shift
        return {"add": a.shift + b.shift, "sub": a.shift - b.shift, "neg": -a.shift}.get(name)

    def _is_separable(self, value: Outside) -> bool:
        return value.side is not None and (self._has_diagonals or value.side != "per_diagonal")

    def _packed(self, value: Any, aval: Any) -> Outside:
        if isinstance(value, Outside):
            return value
        return self._frame.each(lambda *each: jnp.stack(each).reshape(aval.shape), aval, value.flat)

    def _operand(self, value: Outside) -> str:
        return self.operands.setdefault(value, f"{self._name}_{len(self.operands)}")

    # Scalars.

    def elements(self, value: Any) -> np.ndarray:
        value = self._resolved(value)
        if not isinstance(value, Outside) or not value.shape:
            return np.array(value, object)
        return vectors.of(self._frame.elements(value), value.shape)

    def _apply(self, function: Callable[..., Array], dtype: Any, *inputs: Any) -> Any:
        """A JAX function whose result has this dtype, outside if it can be."""
        kinds = (dtype_of(self.steps[each].kind) if isinstance(each, int) else each.dtype for each in inputs)
        if all(isinstance(each, Outside) for each in inputs):
            shape = max((each.shape for each in inputs), key=len)
            value = self._frame.each(function, jax.ShapeDtypeStruct(shape, dtype), inputs)
            if self._is_separable(value):
                return value
        return self.call(function, list(map(_scalar, kinds)), *map(self.as_step, inputs))[0]

    # Look-ups.

    def _resolved(self, value: Any) -> Any:
        if not isinstance(value, View):
            return value
        if value.found is None:
            value.found = self._look_up(value)
        return value.found

    def _look_up(self, view: View) -> Any:
        # An index that is the same for all of a head's scores is applied at once.
        table, indices = view.table, dict(view.indices)
        for axis, index in sorted(view.indices.items(), reverse=True):
            if isinstance(index, Outside) and index.side == "per_head":
                table = self._frame.along(table, axis, indices.pop(axis))
                indices = {each - (each > axis): index for each, index in indices.items()}
        table, indices = self._frame.table_to_index(table, indices)
        axes = sorted(indices)
        sizes = [table.shape[axis] for axis in axes]
        if isinstance(entries := math.prod(sizes), int) and entries > _MOST_ENTRIES:
            raise Unsupported(f"a look-up among {entries:,} entries, which int32 cannot count")

        within = [self._apply(functools.partial(clamped, table.shape[axis]), np.int32, indices[axis]) for axis in axes]
        strides = (math.prod(sizes[after:]) for after in range(1, len(axes) + 1))
        terms = [
            self._apply(functools.partial(jnp.multiply, stride), np.int32, each)
            for stride, each in zip(strides, within, strict=True)
        ]
        flat: Any = functools.reduce(lambda a, b: self._apply(lax.add, np.int32, a, b), terms) if axes else None

        if not isinstance(flat, int):
            found = self._frame.at(table, axes, flat) if axes else table
            if found.shape != view.shape:
                found = self._frame.each(lambda x: x.reshape(view.shape), view, [found])
        elif len(axes) == len(table.shape):
            is_boxed = table.dtype == np.bool_ and self._name == "mask_mod"  # For the bounds of its tiles.
            steps = (flat, *map(self.as_step, within if is_boxed else ()))
            found = vectors.of(
                [self.emit("entry", kind_of(table.dtype), *steps, detail=self._operand(table))], view.shape
            )
        else:
            return self._look_up_each(view)
        return self._filled(view, found)

    def _look_up_each(self, view: View) -> Any:
        if not vectors.can_be_unrolled([view]):
            raise Unsupported(f"a look-up of a row with more than {vectors.LONGEST:,} elements; index all its axes")
        free = [axis for axis in range(len(view.table.shape)) if axis not in view.indices]
        places = itertools.product(*(range(view.table.shape[axis]) for axis in free))
        rest = ({axis: self.constant(np.array(i, np.int32)) for axis, i in zip(free, at, strict=True)} for at in places)
        return vectors.of(
            (self._look_up(replace(view, indices=view.indices | each, shape=())) for each in rest), view.shape
        )

    def _filled(self, view: View, found: Any) -> Any:
        """With the fill value, where an index that has one is out of range."""
        for axis, fill in view.fills.items():
            is_within = self._apply(functools.partial(_is_within, view.table.shape[axis]), bool, view.indices[axis])
            choose = functools.partial(self._apply, functools.partial(_or_else, fill), view.dtype, is_within)
            if isinstance(found, Outside) and isinstance(is_within, Outside):
                found = choose(found)
            else:
                found = vectors.each(choose, [self.elements(found)])
        return found


def _is_from_jax(jaxpr: Any) -> bool:
    return jax.__path__[0] in (getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_src_info or "")


def _scalar(dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), dtype)


def _is_within(size: int, index: Array) -> Array:
    return clamped(size, index).astype(index.dtype) == index


def _or_else(fill: Any, condition: Array, x: Array) -> Array:
    return jnp.where(condition, x, jnp.asarray(fill, x.dtype))
