"""The types of pass. Each takes the call's operands, and says here what else it takes and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

from jax import Array

from jax_attn._problem.config import Config
from jax_attn._problem.derivatives import TANGENT_RESULTS
from jax_attn._problem.operands import Arrays, Operand
from jax_attn._problem.ranking import BEST_KEYS, BEST_SCORES, RESULT_OF, Factors


@dataclass(frozen=True)
class ForwardPass:
    """Computes the output and the row statistics."""

    name: ClassVar[str] = "forward"

    def results(self, config: Config) -> tuple[Operand, ...]:
        return config.results


@dataclass(frozen=True)
class TangentPass:
    """Computes the derivatives of the output and the log-sum-exp along the `Tangents` among the call's options.

    It also takes the forward pass's results. Without `OUTPUT` among them, it holds the row statistics fixed and returns
    a plain sum over the keys, which the caller completes with `rows.normalise_tangents`.
    """

    name: ClassVar[str] = "tangent"

    def results(self, config: Config) -> tuple[Operand, ...]:
        return TANGENT_RESULTS


@dataclass(frozen=True)
class BackwardPass:
    """Computes the gradients with respect to some operands. With `Tangents` among the options, their derivatives.

    It also takes the forward pass's results, `D_OUTPUT` and perhaps `D_LOG_SUM_EXP`. Without `OUTPUT`, the caller has
    folded the output's term into `D_LOG_SUM_EXP`, with `rows.fold_output_into_cotangent`.
    """

    name: ClassVar[str] = "backward"
    wrt: tuple[Operand, ...] = ()

    def results(self, config: Config) -> tuple[Operand, ...]:
        return tuple(operand.gradient for operand in self.wrt)


@dataclass(frozen=True)
class RankingPass:
    """Finds each query's best keys and their scores, for `top_keys`."""

    name: ClassVar[str] = "ranking"

    def results(self, config: Config) -> tuple[Operand, ...]:
        return BEST_KEYS, BEST_SCORES


@dataclass(frozen=True)
class FactorPass:
    """Every derivative of `top_keys`: the gradient of the sum that `Factors` defines, for the factor that it lacks."""

    name: ClassVar[str] = "ranking_derivative"

    def results(self, config: Config) -> tuple[Operand, ...]:
        return tuple(RESULT_OF[factors.missing] for factors in config.find_all(Factors))


TopKeysPass = RankingPass | FactorPass
Pass = ForwardPass | TangentPass | BackwardPass | TopKeysPass
FORWARD, TANGENT, RANKING, FACTOR = ForwardPass(), TangentPass(), RankingPass(), FactorPass()
BACKWARD = BackwardPass()  # For questions about any backward pass, such as which implementation can serve it.

# Runs a pass on a call's arrays, and returns its results. The primitive, one device and a ring each provide one.
Runner = Callable[[Config, Pass, Arrays], Arrays]


class Composite(Protocol):
    """A `Runner` for one shard of the sequence, which is built from other passes. The ring is the only one."""

    def __call__(self, config: Config, pass_: Pass, arrays: Arrays) -> Arrays: ...

    def local_lengths(self, query_lengths: Array) -> Array:
        """Returns how many of this shard's queries lie within the whole sequence's lengths. They are its first."""


@dataclass(frozen=True)
class Signature:
    """The one parameter of the attention primitive. It says what the primitive's flat lists of arrays mean."""

    config: Config
    pass_: Pass
    inputs: tuple[Operand, ...]
    composite: Composite | None = None  # If set, it runs the pass in place of a single implementation.

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return self.pass_.results(self.config)

    def flat(self, run: Runner) -> Callable[..., list[Array]]:
        """Wraps `run` as a function that takes `inputs` and returns `outputs`, in order."""

        def run_flat(*arrays: Array) -> list[Array]:
            results = run(self.config, self.pass_, dict(zip(self.inputs, arrays, strict=True)))
            return [results[operand] for operand in self.outputs]

        return run_flat
