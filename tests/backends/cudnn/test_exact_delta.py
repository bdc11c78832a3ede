"""A backward pass that takes a 16-bit output gives precise gradients if that output is adjusted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._backends.cuda import nvrtc
from jax_attn._backends.cudnn.exact_delta import with_exact_delta
from support import reference
from support.harness import make_inputs, run
from support.stand_in_driver import simulated_launches

needs_nvrtc = pytest.mark.skipif(nvrtc.unavailable() is not None, reason="needs NVRTC")
both_dtypes = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def delta_errors(output, d_output):
    """The error of each row's delta, relative to the sum of its terms' magnitudes."""
    made_up, raised = jax.device_get(jax.jit(with_exact_delta)(output, d_output))
    assert made_up.dtype == raised.dtype == d_output.dtype and np.isfinite(made_up.astype(float)).all()
    output, given, d_output, made_up = (x.astype(float) for x in (output, d_output, raised, made_up))
    assert (abs(d_output - given) <= 2.0**-17 * abs(given).max(axis=-1, keepdims=True)).all()
    return abs((d_output * (made_up - output)).sum(-1)) / (abs(d_output * output).sum(-1) + 1e-300)


@both_dtypes
@pytest.mark.parametrize(("size", "cotangent"), [(1, 1), (5000, 1), (1, 1e-3), (0.05, 1000)])
def test_each_rows_sum_is_nearly_as_exact_as_float32(dtype, size, cotangent):
    rng = np.random.default_rng(0)
    output = (size * (3 + rng.standard_normal((500, 64)))).astype(np.float32)
    d_output = (cotangent * (1 + rng.standard_normal((500, 64)))).astype(dtype)
    assert delta_errors(output, d_output).max() < 2.0**-19


@both_dtypes
def test_rows_of_zeros_and_of_one_entry_are_as_exact(dtype):
    output = np.random.default_rng(0).standard_normal((4, 8), np.float32)
    d_output = np.zeros((4, 8), dtype)
    d_output[1, 3], d_output[2, :2], d_output[3, :2] = 2, (1, 2.0**-24), (-1, 1)
    assert delta_errors(output, d_output).max() < 2.0**-15


def pytorchs_backward(query, key, value, bias, query_lengths, key_lengths, *more, scale, **_):
    import torch

    def on_the_host(*arrays):
        d_output, query, key, value, output, log_sum_exp = (torch.tensor(np.asarray(x, np.float32)) for x in arrays)
        narrow = (x.bfloat16().transpose(1, 2) for x in (d_output, query, key, value, output))
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        gradients = backward(*narrow, log_sum_exp.transpose(1, 2).contiguous().transpose(1, 2), 0.0, True, scale=scale)
        return tuple(x.transpose(1, 2).float().numpy().astype(jnp.bfloat16) for x in gradients)

    log_sum_exp, output, d_output = more[4:7]
    return jax.pure_callback(on_the_host, (query, key, value), d_output, query, key, value, output, log_sum_exp)


@needs_nvrtc
@pytest.mark.parametrize(
    ("foreign", "implementation"),
    [
        pytest.param("stand-in", None, marks=pytest.mark.slow),
        pytest.param("stand-in", "cudnn", marks=pytest.mark.slow),
        pytest.param("PyTorch", None, marks=pytest.mark.peers),
    ],
)
def test_where_one_key_dominates_the_gradients_are_precise(cudnn, foreign, implementation):
    """Through the public function on Blackwell: our forward kernel, and then the foreign backward pass."""
    if foreign == "PyTorch":
        cudnn.backward = pytorchs_backward
    inputs = make_inputs(1, 1024, heads=1, dtype=np.float32)
    inputs["query"] += 1
    inputs["key"][:, 0] = 1.6
    inputs = {name: x.astype(jnp.bfloat16) for name, x in inputs.items()} | {"is_causal": True}
    expected = reference.attention(**inputs).values

    def error(**options):
        with jax_attn.use_implementation(implementation, arch="sm_100"), simulated_launches.simulate():
            got = run(inputs | options)
        assert cudnn.lowered[-1][0] == "backward"
        return np.linalg.norm(got["d_query"].astype(float) - expected["d_query"]) / np.linalg.norm(expected["d_query"])

    precise, rounded = error(), error(precise_gradients=False)
    print(f"dQ is {precise:.2%} off, and {rounded:.2%} without precise gradients")
    assert precise < 0.005 and rounded > 0.02
