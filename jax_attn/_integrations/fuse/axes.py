"""Decides which coordinates of the scores are the batch, the heads and the queries of the call that replaces them.

Any choice gives the right result. This one lets the kernels see the masks, share keys, and read arrays in place.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from jax_attn._integrations.fuse.expressions import Node, walk
from jax_attn._integrations.fuse.indices import KEY, Atoms, Digit, Digits, NotFusable, extent
from jax_attn._integrations.fuse.products import QueryKeyProduct
from jax_attn._problem import Layout

BATCH_AXIS, QUERY_AXIS, KEY_AXIS = -4, -2, -1  # Of `CallAxes.of_scores`.


@dataclass(frozen=True)
class CallAxes:
    """The digits that make up each axis of the call."""

    mapped: Digits  # Further batch axes, one for each digit. The call runs under a `vmap` over each.
    batch: Digits
    kv_heads: Digits
    group: Digits  # The query heads that share a KV head.
    query: Digits
    key: Digits
    layout: Layout
    atoms: Atoms = field(compare=False)

    @property
    def heads(self) -> Digits:
        return self.kv_heads + self.group

    @property
    def of_scores(self) -> list[Digits]:
        """The axes [*mapped, batch, heads, query, key]."""
        return [*((digit,) for digit in self.mapped), self.batch, self.heads, self.query, self.key]

    def of_input(self, length: Digits, heads: Digits, features: Digits) -> list[Digits]:
        """The axes of a query, key, value or output."""
        return [*((digit,) for digit in self.mapped), *self.layout.ordered(self.batch, length, heads), features]

    def varies_along(self, node: Node) -> set[int]:
        """The axes of the scores along which an expression varies, counted from the end."""
        atoms = set(self.atoms.of(node.digits))
        return {at for at, axis in enumerate(self.of_scores, -len(self.of_scores)) if atoms & set(axis)}

    def mixes_tokens(self, node: Node) -> bool:
        """Whether it depends on both the query and the key."""
        return self.varies_along(node) >= {QUERY_AXIS, KEY_AXIS}

    def is_dense(self, node: Node) -> bool:
        """Whether it reads an array that has an entry for each query and key."""
        return any(x.operation == "array" and self.mixes_tokens(x) for x in walk(node))


def choose_axes(
    digits: Digits,
    products: Sequence[QueryKeyProduct],
    value: Node,
    scores: Node,
    per_row: Sequence[Node],
    uniform: Node | None,
) -> CallAxes:
    """`digits` cover all coordinates. `uniform` is dropout's random number, and `per_row` are all other expressions."""
    nodes = walk(*(each.node for each in products), value, scores, *per_row, *filter(None, [uniform]))
    atoms = Atoms([*digits, *(digit for node in nodes for digit in node.digits)])
    key = tuple(x for x in atoms.of(digits) if x.coordinate == KEY)
    query_order, key_order = (atoms.of(itertools.chain(*x.detail[1])) for x in (products[0].query, products[0].key))
    rows = sorted((x for x in atoms.of(digits) if x.coordinate >= 0), key=lambda x: _place(x, query_order))
    of_keys = set(rows) & set(atoms.of(digit for each in products for digit in each.key.digits))
    of_values = set(rows) & set(atoms.of(value.digits))
    shared = [x for x in rows if x not in of_keys | of_values]
    keyed = atoms.of(uniform.inputs[1].digits) if uniform else ()
    query = _choose_query([x for x in shared if x not in keyed], scores, atoms)
    rest = [x for x in rows if x not in query]
    if not query and of_keys != of_values:  # As in an expert router. One of the two would have to be copied.
        raise NotFusable("each query has keys or values of its own, so there is nothing to gain")

    mapped = [x for x in rest if x in keyed]
    if uniform:
        pattern = set(atoms.of(uniform.digits))
        if not pattern >= {*query, *key} or any(x.coordinate == KEY for x in keyed):
            raise NotFusable("its dropout drops the same weights for several queries, or for several keys")
        if pattern & set(rest) - set(keyed):  # Otherwise it is `broadcast_dropout`.
            mapped += [x for x in rest if x not in pattern]
    rest = [x for x in rest if x not in mapped]

    # The heads are the innermost axes: at most one that the keys have too, and then those along which keys are shared.
    split = len(rest)
    while split and rest[split - 1] in shared:
        split -= 1
    split = max(split - 1, 0)

    def is_before_tokens(axis: Sequence[Digit]) -> bool:
        """In memory. Where the queries and the keys disagree, the longer of the two are not transposed."""
        if axis and axis[0] in key_order and extent(key) > extent(query):
            return _place(axis[0], key_order) < _place(key[0], key_order)
        return bool(axis and query) and rows.index(axis[0]) < rows.index(query[0])

    if split == 0 and is_before_tokens(rest) and not is_before_tokens(rest[1:]):
        split = 1
    batch, heads = tuple(rest[:split][-1:]), rest[split:]
    layout = Layout.TIME_MAJOR if batch and not is_before_tokens(batch) else Layout.BATCH_MAJOR
    layout = Layout.HEADS_FIRST if is_before_tokens(heads) else layout
    kv_heads, group = (tuple(x for x in heads if (x in shared) == is_shared) for is_shared in (False, True))
    return CallAxes((*mapped, *rest[:split][:-1]), batch, kv_heads, group, query, key, layout, atoms)


def _place(digit: Digit, order: Digits) -> int:
    """An axis that an array lacks counts as its outermost."""
    return order.index(digit) if digit in order else -1


def _choose_query(shared: list[Digit], scores: Node, atoms: Atoms) -> Digits:
    """Of the coordinates that the keys and values lack, the one that a mask compares with the key, or the longest."""
    coordinates: dict[int, list[Digit]] = defaultdict(list)
    for digit in sorted(shared, reverse=True):
        coordinates[digit.coordinate].append(digit)
    conditions = (x for x in walk(scores) if x.dtype == bool and x.has_key and not x.has_product)
    masked = {atom for x in conditions for atom in atoms.of(x.digits)}
    return tuple(
        max(coordinates.values(), key=lambda axis: (extent(x for x in axis if x in masked), extent(axis)), default=())
    )
