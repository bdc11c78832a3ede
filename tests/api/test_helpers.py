"""`alibi_slopes`, `merge_attention` and the package's public names."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn


def test_the_public_names():
    """Each is promised to every later release."""
    promised = {
        *("dot_product_attention", "explain", "use_implementation", "remat_policy", "merge_attention", "alibi_slopes"),
        *("flax_attention_fn", "ring_attention", "to_zigzag", "from_zigzag", "tune"),
        *("paged_attention", "append_to_pages", "CacheSpec", "KVCache", "apply_rope", "patch"),
        *("varlen_attention", "PassCost", "sparse_attention", "top_keys"),
        *("AttentionResult", "Explanation", "Patch", "PatchedCall", "fuse", "Fused", "FusedSite", "FuseReport"),
    }
    assert set(jax_attn.__all__) == promised
    assert {name for name in dir(jax_attn) if not name.startswith("_")} <= promised | {"linen", "nnx"}


@pytest.mark.parametrize(
    ("heads", "exponents"),
    [(1, [8]), (8, range(1, 9)), (6, [2, 4, 6, 8, 1, 3]), (12, [*range(1, 9), 0.5, 1.5, 2.5, 3.5])],
)
def test_alibi_slopes(heads, exponents):
    np.testing.assert_allclose(jax_attn.alibi_slopes(heads), 2.0 ** -np.array(exponents), rtol=1e-7)


@pytest.mark.parametrize(("heads", "error"), [(0, ValueError), (2.0, TypeError)])
def test_alibi_slopes_checks_the_count(heads, error):
    with pytest.raises(error, match="`num_heads`"):
        jax_attn.alibi_slopes(heads)


def test_merging_weighs_by_the_log_sum_exp_and_passes_over_empty_parts():
    outputs = [jnp.array([[1.0], [1.0], [0.0]]), jnp.array([[5.0], [0.0], [0.0]])]
    logs = [jnp.log(jnp.array([3.0, 2.0, 0.0])), jnp.log(jnp.array([1.0, 0.0, 0.0]))]
    output, log_sum_exp = jax_attn.merge_attention(outputs, logs)
    np.testing.assert_allclose(output, [[2], [1], [0]], rtol=1e-6)
    np.testing.assert_allclose(np.exp(log_sum_exp), [4, 2, 0], rtol=1e-6)
    gradients = jax.grad(lambda *parts: jax_attn.merge_attention(*parts)[0].sum(), (0, 1))(outputs, logs)
    np.testing.assert_allclose(gradients[1], [[-0.75, 0, 0], [0.75, 0, 0]], atol=1e-6)


def test_merging_refuses_integers_which_it_would_truncate():
    with pytest.raises(TypeError, match="`outputs` must have a floating-point dtype"):
        jax_attn.merge_attention([[1], [2]], [0.0, 0.0])


def test_positions_in_a_jax_array_must_fit_int32_too():
    x = jnp.zeros((1, 2, 1, 8))
    with pytest.raises(ValueError, match="`query_positions` must fit int32"):
        jax_attn.dot_product_attention(x, x, x, is_causal=True, query_positions=jnp.uint32(np.uint32([2**31, 0])))


@pytest.mark.parametrize("parts", [2, 8])
def test_merging_copies_no_part(parts):
    output, log_sum_exp = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((512, 8, 128), (512, 8)))
    program = jax.jit(jax_attn.merge_attention).lower([output] * parts, [log_sum_exp] * parts).compile()
    assert program.memory_analysis().temp_size_in_bytes < output.size
