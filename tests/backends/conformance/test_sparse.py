"""`sparse_attention` against the float64 reference, with NaN in every key that no query chose."""

import numpy as np
import pytest

from support import derivatives
from support.harness import check, on_backends, run
from support.sparse import as_latent, every_sparse_option, random_sparse_case, sparse_inputs

sweep = pytest.mark.sweep
pytestmark = on_backends("xla", "blockwise", "cpu", "cuda_sm80")


@pytest.mark.quick_on("xla", "blockwise", "cuda_sm80")
def test_tokens(backend):
    check(backend, sparse_inputs(count=150, dtype=backend.dtypes[0]))


@pytest.mark.quick_on("blockwise")
@pytest.mark.parametrize("block_size", [1, 24])
def test_every_option(backend, block_size):
    sizes = {"heads": 12, "key_heads": 2, "value_dim": 16, "dtype": backend.dtypes[0]}
    inputs = sparse_inputs(queries=7, count=100 // block_size, block_size=block_size, **sizes)
    check(backend, inputs | every_sparse_option(inputs))


def test_latent_keys_of_deepseeks_width(backend):
    inputs = sparse_inputs(1, 3, 90, heads=32, count=70, dim=576, value_dim=512, dtype=backend.dtypes[0])
    check(backend, as_latent(inputs) | {"return_weights": True})


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=sweep) for seed in range(3, 60))])
def test_random_lists_and_options(backend, seed):
    inputs, layout = random_sparse_case(seed, backend.dtypes)
    check(backend, inputs, layout=layout)


def test_lists_with_no_visible_key_give_zeros(backend):
    inputs = sparse_inputs(count=150, dtype=backend.dtypes[0])
    inputs["indices"][0], inputs["indices"][1, 2] = -1, 150
    got = check(backend, inputs)
    assert not got["output"][0].any() and not got["d_key"][0].any()
    assert (got["log_sum_exp"][1, 2] == -np.inf).all()


def test_nan_reaches_only_the_queries_that_see_it(backend):
    inputs = sparse_inputs(count=150, dtype=backend.dtypes[0])
    inputs["indices"][inputs["indices"] == 7] = -1
    inputs["indices"][0, 3, 0, 11] = 7
    clean = run(inputs)
    inputs["key"][0, 7] = inputs["value"][0, 7] = np.nan
    got = run(inputs)
    for name in ("output", "d_query"):
        assert np.isnan(got[name][0, 3].astype(float)).all()
        np.testing.assert_array_equal(np.delete(got[name], 3, axis=1), np.delete(clean[name], 3, axis=1))


def test_reproducible_gradients_have_the_same_bits(backend):
    inputs = sparse_inputs(queries=40, keys=9, count=30, dtype=backend.dtypes[0]) | {"reproducible": True}
    first = check(backend, inputs)
    with backend.active(seed=1):
        again = check(backend, inputs)
    for name, x in first.items():
        np.testing.assert_array_equal(again[name], x, err_msg=name)


@pytest.mark.filterwarnings("ignore:jax_attn runs")
@pytest.mark.parametrize(
    "orders", [("jvp", "jvp-of-vjp", "vjp-of-vjp"), pytest.param(derivatives.SECOND + derivatives.THIRD, marks=sweep)]
)
def test_higher_derivatives(backend, orders):
    inputs = sparse_inputs(2, 4, 30, heads=4, count=5, block_size=2, dim=16, value_dim=8, dtype=backend.dtypes[-1])
    options = every_sparse_option(inputs)
    del options["return_weights"]
    derivatives.check(backend, as_latent(inputs) | options, orders)
