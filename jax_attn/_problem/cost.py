"""What a pass costs, in arithmetic and in memory traffic."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jax_attn._problem.masks import Left, Right
from jax_attn._problem.operands import INPUTS, KEY, OUTPUT, VALUE, Operand
from jax_attn._problem.packed import QUERY_BOUNDS
from jax_attn._problem.passes import BackwardPass, ForwardPass, Pass
from jax_attn._problem.positions import Placement
from jax_attn._problem.problem import Problem
from jax_attn._problem.sparse import ChosenKeys
from jax_attn._problem.storage import Latent, Ragged, Storage


@dataclass(frozen=True)
class PassCost:
    """What one pass costs on one device. See [FLOPs and MFU][flops-and-mfu].

    Attributes:
        flops: The floating-point operations of its matrix products, over the visible scores alone. A forward pass has
            two products. A backward pass has five, one of which recomputes the scores.
        bytes: Its least memory traffic, if it reads each input and writes each result once.
    """

    flops: int
    bytes: int


class SequenceSizes(NamedTuple):
    """For each sequence of a call: its numbers of queries and keys, and the position of its first query."""

    queries: np.ndarray
    keys: np.ndarray
    offsets: np.ndarray

    @classmethod
    def assumed(cls, problem: Problem) -> "SequenceSizes":
        """From shapes alone: there is no padding, packed sequences are equally long, and placed queries come last."""
        count, queries, keys = problem.batch, problem.query_length, problem.key_length
        if is_packed := QUERY_BOUNDS in problem.shapes:
            per_row = problem.shapes[QUERY_BOUNDS].shape[-1] - 1
            per_row = max(min(per_row, queries), 1)  # Any further sequences must be empty.
            count, queries, keys = count * per_row, queries // per_row, -(-keys // per_row)
        elif problem.config.find(Ragged):
            queries = -(-queries // max(problem.batch_shape()[-1], 1))
        offset = keys - queries if is_packed or problem.config.find(Placement) else 0
        return cls(*(np.full(count, size, np.int64) for size in (queries, keys, offset)))

    def visible_scores(self, left: int, right: int) -> int:
        """In one head, under a window with these sides."""

        def up_to(diagonal: np.ndarray) -> np.ndarray:  # How many scores have key index - query index <= diagonal.
            diagonal = diagonal.clip(-self.queries, self.keys)
            return clipped_sum(self.queries + diagonal) - clipped_sum(diagonal)

        def clipped_sum(last: np.ndarray) -> np.ndarray:  # The sum of min(n, keys) for n from 1 to `last`.
            rising = last.clip(0, self.keys)
            return rising * (rising + 1) // 2 + self.keys * (last - self.keys).clip(0)

        return int((up_to(self.offsets + right) - up_to(self.offsets - left - 1)).sum())


def pass_cost(problem: Problem, pass_: Pass) -> PassCost:
    return PassCost(pass_flops(problem, pass_, SequenceSizes.assumed(problem)), pass_bytes(problem, pass_, 1))


def pass_flops(problem: Problem, pass_: Pass, sizes: SequenceSizes) -> int:
    """Of the masks, only a causal mask, a constant window and the length of a list of keys count.

    A tangent pass also has five products.
    """
    left, right = problem.config.find(Left) or Left(), problem.config.find(Right) or Right()
    with_keys, with_values = (1, 1) if isinstance(pass_, ForwardPass) else (3, 2)
    per_score = 2 * (with_keys * problem.head_dim + with_values * problem.value_dim)
    scores = sizes.visible_scores(left.side, right.side)
    if chosen := problem.config.find(ChosenKeys):
        scores = min(scores, int(sizes.queries.sum()) * chosen.keys_per_query(problem.shapes))
    return per_score * problem.heads * scores


def pass_bytes(problem: Problem, pass_: Pass, used_share: float) -> int:
    """It reads the `used_share` of the keys that its sequences have room for, and no other pages or layers."""
    config = problem.config

    def size(operand: Operand) -> int:
        x = problem.shapes[operand]
        if not (config.find(Storage) and operand.is_keyed):
            return math.prod(x.shape) * x.dtype.itemsize
        if config.find(Latent) and operand == VALUE:
            return 0
        is_per_token = operand in (KEY, VALUE) or x.size > problem.key_heads
        return (problem.batch * problem.key_length) ** is_per_token * problem.key_heads * x.shape[-1] * x.dtype.itemsize

    if (chosen := config.find(ChosenKeys)) and problem.key_length:
        used_share = min(used_share, problem.query_length * chosen.keys_per_query(problem.shapes) / problem.key_length)
    results = {result: x.size * x.dtype.itemsize for result, x in problem.results().items()}
    reads = (size(operand) * (used_share if operand.is_keyed else 1) for operand in config.operands)
    forward = round(sum(reads)) + sum(results.values())
    if isinstance(pass_, BackwardPass):  # It reads the output's gradient, and writes those of the inputs.
        return forward + results[OUTPUT] + sum(map(size, INPUTS))
    return forward
