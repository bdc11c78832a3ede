"""Traces a function to a jaxpr, searches that, and runs it rewritten."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jax_attn._integrations.fuse import rewrite
from jax_attn._integrations.fuse.rewrite import Results, Rewriter
from jax_attn._integrations.fuse.scopes import Body, Scope
from jax_attn._integrations.fuse.search import Search

_TRACED = object()  # Stands for a leaf of the result that the jaxpr computes.


class TracedFunction:
    """A function without arguments. What it closes over reaches it unchanged, so nothing has to be declared static."""

    def __init__(self, function: Callable[[], Any]) -> None:
        def traced_leaves() -> list[Array]:
            leaves, self._tree = jax.tree.flatten(function())
            self._leaves = [_TRACED if isinstance(x, jax.core.Tracer) else x for x in leaves]
            return [x for x in leaves if isinstance(x, jax.core.Tracer)]

        try:
            self._jaxpr = jax.make_jaxpr(traced_leaves)()
        except jax.errors.TracerArrayConversionError as error:
            error.add_note(
                "`fuse` passes NumPy arrays on as they are. To index one, give it to `jax.device_put` first."
            )
            raise
        self._run: Callable[[], Results]
        equations = self._jaxpr.jaxpr.eqns
        if _is_one_jit(self._jaxpr):
            params = equations[0].params
            self.search, jitted = _rewrite_jitted(
                params["jaxpr"], rewrite.JitOptions.of(equations[0], params["donated_invars"])
            )
            self._run = functools.partial(_run_in_place_of, self._jaxpr, equations[0], jitted)
        else:
            self.search, self._run = _rewrite(self._jaxpr)

    def run(self) -> Any:
        return self._result(self._run())

    def result_shapes(self) -> Any:
        return self._result(self._jaxpr.out_avals)

    def _result(self, computed: Sequence[object]) -> Any:
        remaining = iter(computed)
        return jax.tree.unflatten(self._tree, [next(remaining) if x is _TRACED else x for x in self._leaves])


def _is_one_jit(closed: ClosedJaxpr) -> bool:
    """Whether the function only calls a jitted one, and returns all of its results."""
    equations, outputs = closed.jaxpr.eqns, set(map(id, closed.jaxpr.outvars))
    return [each.primitive.name for each in equations] == ["jit"] and outputs >= set(map(id, equations[0].outvars))


def _rewrite(jaxpr: ClosedJaxpr) -> tuple[Search, Callable[..., Results]]:
    root = Scope(Body(jaxpr, {}, len(jaxpr.out_avals)))
    search = Search(root)
    return search, lambda *inputs: Rewriter(search.liveness, _fuse_rule).run(root, {}, inputs)


@functools.lru_cache(32)
def _rewrite_jitted(body: ClosedJaxpr, options: rewrite.JitOptions) -> tuple[Search, Callable[..., Results]]:
    """For a function that is already under `jit`. JAX gives the same jaxpr at each call, so it is searched once."""
    search, function = _rewrite(body)
    return search, options.jit(function)


def _run_in_place_of(jaxpr: ClosedJaxpr, equation: JaxprEqn, function: Callable[..., Results]) -> Results:
    values = dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True))

    def read(var: Var | Literal) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    with rewrite.context_of(equation):
        values.update(zip(equation.outvars, function(*map(read, equation.invars)), strict=True))
    return list(map(read, jaxpr.jaxpr.outvars))


def _fuse_rule(rule: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: TracedFunction(lambda: rule(*args)).run()
