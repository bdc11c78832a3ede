"""The keywords that make a call on a cache sparse. Entries number a sequence's tokens, wherever those are stored."""

from collections.abc import Mapping
from typing import TypedDict

from jax_attn._api import checks, sparse
from jax_attn._api.keywords import Integers


class ListOptions(TypedDict, total=False):
    """The keywords of `sparse_attention` that `dot_product_attention` lacks."""

    indices: Integers | None
    block_size: int
    return_weights: bool


LIST_OPTIONS = frozenset(ListOptions.__annotations__)
_DEFAULTS: dict[str, object] = {"block_size": 1, "return_weights": False}


def checked_list_options(options: Mapping[str, object]) -> dict[str, object]:
    """Returns the options that are not None, with all of `LIST_OPTIONS` or, if there are no `indices`, none of them."""
    given = {name: x for name, x in options.items() if x is not None}
    if "indices" not in given:
        for name, read in (("block_size", checks.integer), ("return_weights", checks.flag)):
            if name in given and read(name, given.pop(name)) != _DEFAULTS[name]:
                raise ValueError(f"`{name}` is for sparse attention. Pass `indices` too, or leave `{name}` out.")
        return given
    if others := given.keys() - LIST_OPTIONS - set(sparse.OPTIONS):
        raise ValueError(
            f"`{min(others)}` cannot go with `indices`, which allow only the options of `sparse_attention`. "
            "Leave one of the two out."
        )
    return _DEFAULTS | given
