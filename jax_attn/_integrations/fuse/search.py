"""Finds each softmax whose result reaches a matrix product, and decides which of them to replace."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jax_attn._integrations.fuse import sites
from jax_attn._integrations.fuse.indices import NotFusable
from jax_attn._integrations.fuse.liveness import Liveness
from jax_attn._integrations.fuse.scopes import Scope
from jax_attn._integrations.fuse.sites import Site
from jax_attn._mods.jaxprs import CUSTOM_RULE_CALLS, avals, open_jaxpr

_EXPONENTIALS = ("exp", "exp2")
# Exponentials that are yet to be summed are followed through these alone. Others are not part of a softmax.
_BEFORE_THE_SUM = {"mul", "div", "select_n", "convert_element_type", "reshape", "transpose", "broadcast_in_dim"}
_BEFORE_THE_SUM |= {"squeeze", "copy", "name", "sharding_constraint", "reshard", "pvary", "reduce_sum"}


@dataclass(eq=False)
class SoftmaxCandidate:
    """An exponential that may be part of a softmax."""

    scope: Scope
    equation: JaxprEqn
    number: int  # Candidates are numbered in the order of the program.
    is_summed: bool = False
    product: tuple[Scope, JaxprEqn] | None = None  # That of its site, or else the first that it reached.
    site: Site | None = None
    reason: str = "its result does not reach a matrix product"

    @property
    def is_differentiated(self) -> bool:
        """Whether the function that was given to `fuse` has already taken a derivative through it."""
        equations = (self.equation, *(scope.call for scope in self.scope.lineage() if scope.call))
        return any("jvp(" in str(each.source_info.name_stack) for each in equations)


class _Origin(NamedTuple):
    """Marks a variable that is computed from an exponential, with no matrix product in between."""

    candidate: SoftmaxCandidate
    is_summed: bool


class Search:
    """The result of searching one jaxpr."""

    def __init__(self, root: Scope) -> None:
        self._candidates: list[SoftmaxCandidate] = []
        self._rewritten: set[Scope] = set()  # Those that have a site in them, at any depth.
        self._contents = functools.cache(self._primitive_names)
        self._visit(root, {})
        self.softmaxes = [each for each in self._candidates if each.is_summed]
        self.liveness = self._drop_shared_sites(root)

    def _drop_shared_sites(self, root: Scope) -> Liveness:
        """Gives up each site whose scores the program would still compute."""
        while True:
            found = [each for each in self._candidates if each.site]
            liveness = Liveness(root, [each.site for each in found if each.site])
            shared = [each for each in found if each.site and any(map(liveness.is_needed, each.site.replaced))]
            if not shared:
                return liveness
            for each in shared:
                each.site, each.reason = None, "its scores, weights or dropout pattern are also used elsewhere"

    def _primitive_names(self, jaxpr: Jaxpr) -> frozenset[str]:
        inner = (open_jaxpr(each) for equation in jaxpr.eqns for each in jaxprs_in_params(equation.params))
        return frozenset(equation.primitive.name for equation in jaxpr.eqns).union(*map(self._contents, inner))

    def _has_exponential(self, jaxpr: Jaxpr) -> bool:
        return not self._contents(open_jaxpr(jaxpr)).isdisjoint(_EXPONENTIALS)

    def _visit(self, scope: Scope, inputs: Mapping[Var, _Origin]) -> list[_Origin | None]:
        """Follows the exponentials through a scope, and returns the origin of each of its outputs."""
        origins = dict(inputs)

        def origin(var: Var | Literal) -> _Origin | None:
            return None if isinstance(var, Literal) else origins.get(var)

        for equation in scope.jaxpr.eqns:
            name, given = equation.primitive.name, list(map(origin, equation.invars))
            source = _combined(given) if any(given) else None
            results = [source] * len(equation.outvars)
            if name in _EXPONENTIALS:
                candidate = SoftmaxCandidate(scope, equation, len(self._candidates))
                self._candidates.append(candidate)
                results = [_Origin(candidate, bool(source and source.is_summed))]
            elif name == "dot_general":
                for side, each in enumerate(given):
                    self._try(each, scope, equation, side)
                continue
            elif bodies := list(jaxprs_in_params(equation.params)):
                if source or any(map(self._has_exponential, bodies)):
                    results = self._visit_call(scope, equation, given) or results
            elif source and name == "reduce_sum":
                source.candidate.is_summed = True
                results = [source._replace(is_summed=True)]
            elif not source or not (source.is_summed or name in _BEFORE_THE_SUM) or _outgrows(equation, source):
                continue
            origins.update((var, each) for var, each in zip(equation.outvars, results, strict=True) if each)
        return list(map(origin, scope.jaxpr.outvars))

    def _visit_call(self, scope: Scope, equation: JaxprEqn, given: list[_Origin | None]) -> list[_Origin | None]:
        """Returns the origins of the equation's results, or nothing if its bodies cannot be rewritten."""
        outputs = []
        for child in scope.children(equation):
            # A body's inputs are the equation's last operands.
            inputs = zip(reversed(child.jaxpr.invars), reversed(given), strict=False)
            results = self._visit(child, {var: each for var, each in inputs if each})
            outputs += [results] * child.body.has_results
        contents = (self._contents(open_jaxpr(each)) for each in jaxprs_in_params(equation.params))
        if not outputs and any(names >= {"exp", "reduce_sum", "dot_general"} for names in contents):
            missed = SoftmaxCandidate(scope, equation, len(self._candidates), is_summed=True, product=(scope, equation))
            name = "platform_dependent" if "branches_platforms" in equation.params else equation.primitive.name
            missed.reason = f"it is inside `{name}`, which `fuse` does not rewrite"
            self._candidates.append(missed)
        return [_combined(list(each)) if any(each) else None for each in zip(*outputs, strict=True)]

    def _try(self, origin: _Origin | None, scope: Scope, equation: JaxprEqn, side: int) -> None:
        if not origin or (candidate := origin.candidate).site:
            return
        candidate.is_summed |= origin.is_summed
        try:
            site = sites.find(scope, equation, side, self._rewritten)
            if site.attention.softmax.dropout and (candidate.is_differentiated or _is_in_custom_rule(scope)):
                raise NotFusable("its dropout must keep its pattern, which a derivative that is already written uses")
        except NotFusable as error:
            if not candidate.product:
                candidate.product, candidate.reason = (scope, equation), str(error)
        else:
            candidate.product, candidate.site = (scope, equation), site
            self._rewritten.update(scope.lineage())


def _outgrows(equation: JaxprEqn, origin: _Origin) -> bool:
    """Whether the result is larger than the softmax, as when a router's weights multiply its experts' outputs."""
    sizes = [aval.size for each in (equation, origin.candidate.equation) for aval in avals(each.outvars[:1])]
    return len(sizes) == 2 and not any(map(jax.export.is_symbolic_dim, sizes)) and sizes[0] > sizes[1]


def _combined(origins: list[_Origin | None]) -> _Origin:
    found = [each for each in origins if each]
    return _Origin(max((x.candidate for x in found), key=_rank), any(x.is_summed for x in found))


def _rank(candidate: SoftmaxCandidate) -> tuple[int, int]:
    """Of the exponentials that make up some weights, the scores' is the largest. A sink's has no axis for the keys."""
    shape = avals(candidate.equation.outvars)[0].shape
    return sum(size != 1 for size in shape), candidate.number


def _is_in_custom_rule(scope: Scope) -> bool:
    return any(each.call and each.call.primitive.name in CUSTOM_RULE_CALLS for each in scope.lineage())
