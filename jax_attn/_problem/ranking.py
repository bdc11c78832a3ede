"""`top_keys`: for each query and key head, the keys with the largest `sum_h weight[h] * relu(query[h] . key)`.

`_backends/ranking.py` defines these options. Such a call has no values: `VALUE` repeats the keys, and nothing reads it.
"""

from dataclasses import dataclass

import numpy as np

from jax_attn._problem.operands import KEY, Operand, Shapes
from jax_attn._problem.option import Option

HEAD_WEIGHTS = Operand("head_weights", "bnt", np.float32, has_gradient=True)

# What the ranking pass returns, best first. A block is given by its best key, which is all that derivatives need.
BEST_KEYS = Operand("best_keys", "btkc", np.int32)
BEST_SCORES = Operand("best_scores", "btkc", np.float32)

QUERY_FACTOR = Operand("query_factor", "btnd", np.float32)
KEY_FACTOR = Operand("key_factor", "bskd", is_large=True)
SCORE_FACTOR = Operand("score_factor", "btkc", np.float32)
FACTORS = (QUERY_FACTOR, KEY_FACTOR, SCORE_FACTOR)
# A pass's result for each factor. The key factor's has the keys' own batch, so examples that share those add to one.
RESULT_OF = {QUERY_FACTOR: QUERY_FACTOR, KEY_FACTOR: KEY.gradient, SCORE_FACTOR: SCORE_FACTOR}


@dataclass(frozen=True)
class TopKeys(Option):
    """Keeps the `count` best blocks of `block_size` keys. A block has the score of its best visible key.

    NaN ranks above every number, a tie goes to the lower index, and a score of -inf is never chosen.
    """

    count: int = 0
    block_size: int = 1
    argument = "`count`"
    whole_axes = "sc"

    def constants(self) -> dict[str, np.generic]:
        return {"block_size": np.int32(self.block_size)}

    def sizes(self, shapes: Shapes) -> dict[str, int]:
        return {"c": self.count}


@dataclass(frozen=True)
class HeadWeights(Option):
    """Each query head's term is multiplied by its weight."""

    argument = "`weights`"
    operands = (HEAD_WEIGHTS,)


@dataclass(frozen=True)
class Relu(Option):
    """A query head adds nothing where its product with the key is negative."""

    argument = "`relu`"

    def constants(self) -> dict[str, np.generic]:
        return {"relu": np.bool_(True)}


@dataclass(frozen=True)
class Factors(Option):
    """Two of the three `FACTORS` of this sum, over all queries t, heads h and entries c of the `ChosenKeys`:

        score_factor[t,c] * gate[t,h,c] * (query_factor[t,h] . key_factor[indices[t,c]])

    The gate is 1, or with `Relu` whether `query[t,h] . key[indices[t,c]]` is positive. Neither it nor the indices have
    a derivative. So every derivative of the scores, of any order, is made of this sum's gradients for one factor.
    """

    operands: tuple[Operand, ...] = ()  # type: ignore[misc]
    argument = "a derivative of `top_keys`"

    def constants(self) -> dict[str, np.generic]:
        return {"missing_factor": np.int32(FACTORS.index(self.missing))}

    @property
    def missing(self) -> Operand:
        return next(factor for factor in FACTORS if factor not in self.operands)
