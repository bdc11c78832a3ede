"""What cuDNN declares for each pass, and where it is the automatic choice. Nothing here is compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._backends.cuda import nvrtc

pytestmark = pytest.mark.skipif(nvrtc.unavailable() is not None, reason="needs NVRTC")


def explain(arch, queries=1024, keys=1024, dim=128, value_dim=None, dtype="bfloat16", key_batch=2, **options):
    shapes = [(2, queries, 4, dim), (key_batch, keys, 2, dim), (key_batch, keys, 2, value_dim or dim)]
    return jax_attn.explain(*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes), arch=arch, **options)


def passes_on_cudnn(*sizes, **options):
    return [name for name in ("forward", "backward") if f"{name}: cuDNN" in explain(*sizes, **options).details]


BOTH, FORWARD, BACKWARD = ["forward", "backward"], ["forward"], ["backward"]


@pytest.mark.parametrize(
    ("arch", "call", "expected"),
    [
        ("sm_100", {}, BOTH),
        ("sm_103", {"is_causal": True, "dim": 64, "dtype": "float16"}, BOTH),
        ("sm_100", {"is_causal": True, "local_window_size": (100, 0), "queries": 1100, "keys": 2048}, BOTH),
        ("sm_100", {"precise_gradients": True}, BACKWARD),
        ("sm_100", {"sinks": np.zeros(4, np.float32), "return_max_logit": True}, BACKWARD),
        ("sm_100", {"reproducible": True}, FORWARD),
        ("sm_100", {"queries": 1023}, []),
        ("sm_100", {"keys": 896}, []),
        ("sm_100", {"keys": 1088}, []),
        ("sm_100", {"dim": 192}, []),
        ("sm_100", {"dim": 256}, []),
        ("sm_100", {"dtype": "float32"}, []),
        ("sm_100", {"key_value_seq_lengths": [5, 9]}, []),
        ("sm_100", {"logits_soft_cap": 5}, []),
        ("sm_100", {"implementation": "cuda"}, []),
        ("sm_120", {}, []),
        ("sm_90", {}, []),
        ("sm_80", {}, []),
    ],
    ids=str,
)
def test_the_automatic_choice(cudnn, arch, call, expected):
    call = {"precise_gradients": False} | call
    assert passes_on_cudnn(arch, **call) == expected
    assert call["precise_gradients"] or "several times" not in str(explain(arch, **call))


@pytest.mark.parametrize(
    ("arch", "version", "call", "expected"),
    [
        ("sm_80", 92300, {}, BOTH),
        ("sm_80", 92300, {"dim": 256}, []),
        ("sm_80", 92300, {"value_dim": 64}, []),
        ("sm_75", 92300, {}, []),
        ("sm_90", 91900, {"dim": 256}, BOTH),
        ("sm_90", 91900, {"dim": 192, "value_dim": 128}, BOTH),
        ("sm_90", 90900, {"dim": 192, "value_dim": 128}, []),
        ("sm_90", 91001, {}, FORWARD),
        ("sm_90", 91900, {"dim": 20}, []),
        ("sm_90", 91900, {"queries": 1, "keys": 1}, FORWARD),
        ("sm_90", 91900, {"queries": 9, "bias": np.zeros((9, 1024), np.float32)}, FORWARD),
        ("sm_90", 91900, {"queries": 2048, "is_causal": True, "local_window_size": (9, 0)}, []),
        ("sm_100", 91900, {"dim": 192}, FORWARD),
        ("sm_100", 91900, {"dim": 192, "value_dim": 128}, BOTH),
        ("sm_100", 92200, {"dim": 256}, FORWARD),
        ("sm_100", 92300, {"dim": 256}, BOTH),
        ("sm_103", 91002, {}, []),
        ("sm_120", 92300, {"dim": 256}, FORWARD),
    ],
    ids=lambda x: str(x)[:60],
)
def test_the_limits_of_each_pass(cudnn, arch, version, call, expected):
    cudnn.version = version
    assert passes_on_cudnn(arch, implementation="cudnn", **call) == expected
    if expected == FORWARD:
        assert "cudnn has no backward pass here" in str(explain(arch, implementation="cudnn", **call))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"sinks": np.zeros(4)}, "`sinks`"),
        ({"logits_soft_cap": 3}, "`logits_soft_cap`"),
        ({"is_causal": True, "query_offset": 1}, "`query_offset`"),
        ({"local_window_size": 2}, "`local_window_size` that is not causal"),
        ({"local_window_size": (2, None)}, "`local_window_size` that is not causal"),
        ({"dropout_rate": 0.1, "dropout_rng": np.zeros(2, np.uint32)}, "dropout"),
        ({"mask_mod": lambda b, h, q, k: k <= q}, "`mask_mod`"),
        ({"time_major": True}, "`time_major`"),
        ({"page_table": np.zeros((2, 1), int), "key_value_seq_lengths": [8, 8]}, "`page_table`"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_call_that_names_it_is_refused_what_it_would_drop(cudnn, options, named):
    x = jnp.zeros((2, 8, 4, 16), jnp.bfloat16)
    attention = jax_attn.paged_attention if "page_table" in options else jax_attn.dot_product_attention
    with jax_attn.use_implementation("cudnn", arch="sm_90"), pytest.raises(NotImplementedError, match=named):
        attention(x, x, x, **options)


@pytest.mark.parametrize(
    ("derivative", "message"),
    [
        (lambda attention, x: jax.grad(lambda x: attention(x)[1].sum())(x), "cannot differentiate the log-sum-exp"),
        (lambda attention, x: jax.jvp(attention, (x,), (x,)), "no forward mode"),
    ],
    ids=["log-sum-exp", "forward mode"],
)
def test_the_derivatives_that_it_lacks_are_refused(cudnn, derivative, message):
    with jax_attn.use_implementation("cudnn", arch="sm_90"), pytest.raises(NotImplementedError, match=message):
        x = jnp.zeros((2, 8, 4, 16), jnp.bfloat16)
        derivative(lambda x: jax_attn.dot_product_attention(x, x, x, return_residual=True), x)


def test_where_it_would_be_faster_and_is_passed_over_the_call_warns(cudnn):
    assert "If every row has one, pass" in str(explain("sm_100", bias=np.zeros((1, 1024), np.float32)))
    assert "Where you take no derivative, pass `precise_gradients=False`" in str(explain("sm_100"))
    cudnn.version = None
    assert "several times as fast. But JAX finds no cuDNN" in str(explain("sm_100"))
    x = jax.ShapeDtypeStruct((1, 1024, 1, 16), jnp.bfloat16)
    with jax_attn.use_implementation(None, arch="sm_100"), pytest.warns(UserWarning, match="no cuDNN") as caught:
        for length in (1024, 2048):
            traced = jax.jit(jax_attn.dot_product_attention).trace(*[x.update(shape=(1, length, 1, 16))] * 3)
            assert "sm80_forward" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert len(caught) == 1
