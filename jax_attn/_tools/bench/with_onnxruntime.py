"""ONNX Runtime as a contender. Importing this module imports it, with its telemetry off."""

import os
from collections.abc import Callable

import numpy as np

from jax_attn._tools import machine
from jax_attn._tools.bench.case import Case

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from onnx import ModelProto, TensorProto, helper

onnxruntime.disable_telemetry_events()  # In case it was imported before.

_INPUTS, _DOMAIN = ("query", "key", "value"), "com.microsoft"


def compile_case(case: Case, arrays: list[np.ndarray]) -> Callable[[], np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = machine.cores()
    options.log_severity_level = 4  # Log nothing: errors are raised as well.
    options.add_session_config_entry("session.force_spinning_stop", "1")  # The next contender needs the cores.
    session = onnxruntime.InferenceSession(_model(case).SerializeToString(), options, ["CPUExecutionProvider"])

    output = np.empty((case.batch, case.queries, case.heads, case.value_head_dim), np.float32)
    binding = session.io_binding()
    for name, x in zip(_INPUTS, arrays, strict=True):
        binding.bind_cpu_input(name, x.reshape(*x.shape[:2], -1))  # The operators take [B, T, N * D].
    merged_shape = (case.batch, case.queries, case.heads * case.value_head_dim)
    binding.bind_output("output", "cpu", 0, np.float32, merged_shape, output.ctypes.data)

    def run() -> np.ndarray:
        session.run_with_iobinding(binding)
        return output

    return run


def _model(case: Case) -> ModelProto:
    """Uses `GroupQueryAttention`, the fast causal operator, unless the values have a head dim of their own."""
    constants = []
    if case.causal and case.head_dim == case.value_head_dim:
        constants = [
            helper.make_tensor("last_keys", TensorProto.INT32, [case.batch], [case.keys - 1] * case.batch),
            helper.make_tensor("length", TensorProto.INT32, [], [case.keys]),
        ]
        names = [*_INPUTS, "", "", "last_keys", "length"], ["output", "cached_key", "cached_value"]
        operator, attributes = "GroupQueryAttention", {"kv_num_heads": case.key_heads}
    else:
        names = [*_INPUTS], ["output"]
        operator, attributes = "MultiHeadAttention", {"unidirectional": int(case.causal)}
    node = helper.make_node(operator, *names, domain=_DOMAIN, num_heads=case.heads, **attributes)
    *inputs, output = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in (*_INPUTS, "output"))
    graph = helper.make_graph([node], "attention", inputs, [output], constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_DOMAIN, 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)
