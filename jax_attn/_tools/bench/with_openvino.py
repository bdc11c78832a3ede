"""OpenVINO as a contender. Importing this module imports it, without its telemetry."""

import sys
from collections.abc import Callable

import numpy as np

from jax_attn._tools import machine
from jax_attn._tools.bench.case import Case

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO falls back to its own stub.

import openvino  # noqa: E402
from openvino import opset13  # noqa: E402


def compile_case(case: Case, arrays: list[np.ndarray]) -> Callable[[], np.ndarray]:
    if case.key_heads != case.heads:
        raise NotImplementedError("its operator has no grouped heads")
    parameters = [opset13.parameter(list(array.shape), np.float32) for array in arrays]
    swap = opset13.constant(np.array([0, 2, 1, 3]))
    heads_first = [opset13.transpose(parameter, swap) for parameter in parameters]
    output = opset13.transpose(opset13.scaled_dot_product_attention(*heads_first, causal=case.causal), swap)

    # By default it would compute in bfloat16 where it can, and pin this thread, which the other contenders use too.
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": machine.cores(),
        "ENABLE_CPU_PINNING": False,
    }
    compiled = openvino.Core().compile_model(openvino.Model([output], parameters), "CPU", settings)
    request = compiled.create_infer_request()
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]
