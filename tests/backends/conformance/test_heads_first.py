"""`heads_first=True` on the paths that address memory differently. The random cases add the other options."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support import derivatives
from support.derivative_inputs import with_lengths
from support.harness import assert_matches_reference, check, details, make_inputs, run
from support.layouts import HEADS_FIRST

BF16 = jnp.bfloat16


def test_several_tiles_of_grouped_heads_with_padding(backend):
    inputs = make_inputs(2, 300, 270, heads=4, key_heads=2, dtype=BF16) | {
        "query_seq_lengths": np.array([300, 131], np.int32),
        "key_value_seq_lengths": np.array([129, 270], np.int32),
        "is_causal": True,
        "causal_alignment": "bottom_right",
        "reproducible": True,
    }
    got = check(backend, inputs, layout=HEADS_FIRST)
    if backend.implementation not in ("xla", "blockwise"):  # The kernels do the same arithmetic in every layout.
        for name, x in run(inputs).items():
            np.testing.assert_array_equal(got[name], x, err_msg=name)


@pytest.mark.parametrize(("queries", "keys"), [(2, 2700), (7, 9)], ids=["split keys", "tiny"])
def test_few_queries(backend, queries, keys):
    inputs = make_inputs(2, queries, keys, heads=6, key_heads=2, dtype=BF16)
    inputs["key_value_seq_lengths"] = np.array([keys - 2, keys // 3], np.int32)
    assert keys < 100 or not backend.is_cuda or "keys split" in details(inputs)
    check(backend, inputs, layout=HEADS_FIRST)


def test_forward_mode_with_a_traced_scale(backend):
    inputs = with_lengths(backend.dtypes[-1], 40, 50, scale=np.array(0.2, np.float32))
    derivatives.check(backend, inputs, derivatives.FIRST, layout=HEADS_FIRST)


def test_vmap_over_examples_that_have_no_batch_axis(backend):
    def mapped(query, key, value, **options):
        return jax.vmap(lambda *arrays: jax_attn.dot_product_attention(*arrays, **options))(query, key, value)

    inputs = make_inputs(3, 20, heads=4, key_heads=2, dtype=BF16)
    assert_matches_reference(backend, run(inputs, layout=HEADS_FIRST, function=mapped), inputs)
