"""The patch itself: its scope, its report, and what it leaves alone."""

import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.nn import dot_product_attention as bound_early

import jax_attn

pytestmark = pytest.mark.interface
X = np.random.default_rng(0).standard_normal((2, 8, 2, 16), np.float32)
attention = jax.jit(lambda x: bound_early(x, x, x, implementation="xla"))


def is_fused():
    return "jax_attn_cpu_forward" in attention.lower(X).as_text()


def test_it_nests_retraces_and_undoes_itself():
    before = (bound_early.__code__, dict(vars(bound_early)), list(sys.meta_path), inspect.signature(bound_early))
    assert not is_fused()
    with pytest.raises(KeyError), jax_attn.patch():
        with jax_attn.patch():
            assert is_fused()
        assert is_fused() and ThreadPoolExecutor().submit(is_fused).result()
        assert inspect.signature(bound_early) == before[-1]
        raise KeyError
    assert not is_fused()
    assert (bound_early.__code__, vars(bound_early), sys.meta_path, inspect.signature(bound_early)) == before


def test_entering_again_traces_nothing_again():
    traces = []
    counted = jax.jit(lambda x: traces.append(1) or bound_early(x, x, x))
    for _ in range(3):
        with jax_attn.patch():
            counted(X)
    assert len(traces) == 1


def test_the_report():
    patch = jax_attn.patch(report=True).start()
    attention(X)
    patch.stop()
    assert str(patch) == "jax.nn's attention, with a query of float32[2, 8, 2, 16], runs on cpu"
    with pytest.raises(ValueError, match="not in force"):
        patch.stop()
    with pytest.raises(ValueError, match="report=True"):
        _ = jax_attn.patch().calls


def test_the_residual_is_as_jax_nn_gives_it():
    def both(x):
        return jax.jvp(lambda x: bound_early(x, x, x, is_causal=True, return_residual=True)[1], (x,), (x,))

    x = X.astype(jnp.bfloat16)
    with jax_attn.patch():
        got = jax.jit(both)(x)
    assert got[0].dtype == jnp.bfloat16 and not got[1].any()
    for ours, theirs in zip(got, jax.jit(both)(x), strict=True):
        np.testing.assert_allclose(ours.astype(np.float32), theirs.astype(np.float32), rtol=1e-2, atol=1e-2)
        assert ours.dtype == theirs.dtype


def sown(x):
    layer = nn.MultiHeadAttention(2)
    return layer.init_with_output(jax.random.key(0), x[..., 0, :], sow_weights=True, mutable=True)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: bound_early(x, x, x, local_window_size=(-1, 2)), "cannot be negative"),
        (lambda x: nn.dot_product_attention(x * 1j, x, x), "floating-point|real"),
        (lambda x: bound_early(*[x.astype(np.float64)] * 3), "no kernel serves it.*float64"),
        (sown, "`sow_weights`"),
    ],
    ids=["window", "complex", "float64", "sown weights"],
)
def test_what_no_kernel_serves_stays_with_the_library(function, reason):
    with jax.enable_x64("float64" in reason):
        with jax_attn.patch(report=True) as patch, pytest.warns(UserWarning, match=reason) as caught:
            got = jax.jit(function)(X)
        jax.tree.map(np.testing.assert_array_equal, got, jax.jit(function)(X))
    assert len(caught) == 1 and [call.implementation for call in patch.calls] == [None]


def test_a_wrong_call_gets_the_librarys_own_error():
    with jax_attn.patch(), pytest.raises(ValueError, match="query dtype should be"):
        bound_early(X.astype(np.float16), X, X)


@pytest.mark.slow
def test_it_imports_no_library_and_reaches_those_that_come_later():
    program = """if True:
        import sys, jax, jax_attn
        patch = jax_attn.patch(report=True).start()
        assert not {"flax", "keras", "equinox"} & sys.modules.keys()
        from flax import linen
        jax.eval_shape(linen.MultiHeadAttention(2).init, jax.random.key(0), jax.numpy.zeros((1, 4, 8)))
        print(patch)
    """
    assert "flax.linen's attention" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_symbolic_lengths_as_keras_infers_shapes_with():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 2, 16"), np.float32)
    with jax_attn.patch(report=True) as patch:
        assert jax.eval_shape(attention, x).shape == x.shape
    assert [call.implementation for call in patch.calls] == ["cpu"]


def test_a_negative_side_in_an_array_keeps_its_meaning():
    earlier = jax.jit(lambda sides: bound_early(X, X, X, local_window_size=tuple(sides)))
    with jax_attn.patch(), pytest.warns(UserWarning, match="`local_window_size` is an array"):
        got = earlier(np.array([3, -1]))
    np.testing.assert_array_equal(got, earlier(np.array([3, -1])))


def test_a_function_that_other_code_has_replaced(monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", jax.jit(bound_early))
    with jax_attn.patch():
        assert is_fused()
    monkeypatch.setattr(nn.attention, "dot_product_attention", lambda: monkeypatch)
    with pytest.raises(UserWarning, match="cannot reach flax"):
        jax_attn.patch().start()
    jax.clear_caches()
    assert not is_fused()
