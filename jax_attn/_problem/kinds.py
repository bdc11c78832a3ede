"""Every class of option that changes what attention means. Those of storage.py only move its arrays."""

from jax_attn._mods import options  # noqa: F401  They define them.
from jax_attn._problem import dropout, masks, positions, scores, softmax  # noqa: F401  They define them.
from jax_attn._problem.option import Option
from jax_attn._problem.storage import Storage


def _below(base: type[Option]) -> list[type[Option]]:
    own = [base] if hasattr(base, "argument") else []
    return own + [kind for subclass in base.__subclasses__() for kind in _below(subclass)]


KINDS = sorted(set(_below(Option)) - set(_below(Storage)), key=lambda kind: kind.__name__)


def needs_positions(argument: str) -> bool:
    """Whether this argument of `dot_product_attention` asks for an option that does."""
    return any((kind.needs_positions or kind.bakes_positions) and f"`{argument}`" in kind.argument for kind in KINDS)
