"""Runs OpenVINO or ONNX Runtime as a contender. They serve only plain float32 forward passes on the CPU."""

from collections.abc import Callable

import numpy as np

from jax_attn._problem import Layout
from jax_attn._tools.bench.case import Case
from jax_attn._tools.bench.inputs import Inputs
from jax_attn._tools.bench.timing import Work
from jax_attn._tools.bench.trial import FirstRun, Trial

# Compiles a case for its batch-major query, key and value. Each call of the result fills the same output.
Engine = Callable[[Case, list[np.ndarray]], Callable[[], np.ndarray]]


def prepare(engine: Engine, inputs: Inputs) -> Trial:
    case = inputs.case
    refusals = {
        case.dtype: case.dtype != "float32",
        "masks other than causal": case.mask or case.as_function,
        "changed scores": case.soft_cap or case.relative_bias or case.shared_bias,
        "a decoding step": case.queries != case.keys,
        "inputs that are not batch-major": case.layout is not Layout.BATCH_MAJOR,
    }
    for what, applies in refusals.items():
        if applies:
            raise NotImplementedError(f"the benchmark has no graph of it for {what}")

    def check() -> FirstRun:
        run = engine(case, inputs.arguments(np.array))
        return FirstRun(inputs.error_of([run()]), Work(run, lambda _: None))

    return Trial(check)
