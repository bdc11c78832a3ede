"""The functions under JAX's transformations and modes, and what their gradients cost."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_attn
from jax_attn._extension import native
from support import harness
from support.harness import make_inputs
from support.random_cases import MASK_MODS, by_both_tokens, by_distance

pytestmark = pytest.mark.interface
rng = np.random.default_rng(0)
X, TABLES = rng.standard_normal((3, 2, 24, 2, 8), np.float32), rng.standard_normal((3, 2, 16), np.float32)


def both(table, *arguments):
    return by_both_tokens(table, by_distance(table, *arguments), *arguments[1:])


def loss(x, table, reach=5, keys=None, **options):
    def mask_mod(batch, head, query, key):
        return key // 2 <= query // 2 + reach + batch

    keys = x if keys is None else keys
    return jnp.sin(harness.attention(x, keys, keys, learned=table, score_mod=both, mask_mod=mask_mod, **options)).sum()


gradients = jax.value_and_grad(loss, (0, 1))
one_by_one = jax.jit(gradients)


def assert_close(got, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5), got, expected)


def stacked(results):
    return jax.tree.map(lambda *each: np.stack(each), *results)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, 0)], ids=str)
def test_vmap_of_the_gradient(axes):
    each = list(zip(X, TABLES, np.int32([0, 3, 9]), strict=True))
    each = [[own[at] if axis == 0 else each[0][at] for at, axis in enumerate(axes)] for own in each]
    arguments = [
        np.stack(column) if axis == 0 else column[0] for column, axis in zip(zip(*each, strict=True), axes, strict=True)
    ]
    assert_close(jax.jit(jax.vmap(gradients, axes))(*arguments), stacked(one_by_one(*own) for own in each))


@pytest.mark.parametrize("table_axis", [None, 0])
def test_the_gradient_of_vmap_with_shared_keys(table_axis):
    def total(table, map):
        return map(lambda x, table: loss(x, table, keys=X[0]), table).sum()

    def in_turn(function, table):
        return jnp.stack([function(x, table if table_axis is None else table[at]) for at, x in enumerate(X)])

    table = TABLES[0] if table_axis is None else TABLES
    got = jax.jit(jax.grad(functools.partial(total, map=lambda f, table: jax.vmap(f, (0, table_axis))(X, table))))(
        table
    )
    assert_close(got, jax.jit(jax.grad(functools.partial(total, map=in_turn)))(table))


def test_several_batch_axes_count_as_one():
    expected = one_by_one(X.reshape(6, 24, 2, 8), TABLES[0])
    assert_close(jax.tree.map(np.ravel, one_by_one(X, TABLES[0])), jax.tree.map(np.ravel, expected))


def test_scan_and_checkpoint():
    def layers(tables):
        layer = jax.checkpoint(lambda total, own: (total + loss(X[0], *own), None), policy=jax_attn.remat_policy)
        return jax.lax.scan(layer, 0.0, (tables, jnp.arange(3)))[0]

    expected = [one_by_one(X[0], table, np.int32(reach))[1][1] for reach, table in enumerate(TABLES)]
    assert_close(jax.jit(jax.grad(layers))(TABLES), np.stack(expected))


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["xla", pytest.param("blockwise", marks=pytest.mark.sweep)])
def test_second_derivatives_match_differences(implementation):
    def smooth(table):
        score_mod = lambda s, b, h, q, k: jax.nn.softplus(s * table[h, q % 16]) + table[h, abs(q - k) % 16]  # noqa: E731
        return jnp.sin(
            jax_attn.dot_product_attention(x, x, x, score_mod=score_mod, implementation=implementation)
        ).sum()

    with jax.enable_x64():
        x, (table, direction, _) = X[0].astype(float), TABLES.astype(float)
        gradient = jax.jit(jax.grad(smooth))
        difference = (gradient(table + 1e-6 * direction) - gradient(table - 1e-6 * direction)) / 2e-6
        assert_close(jax.jvp(gradient, (table,), (direction,))[1], difference)


@pytest.mark.sweep
def test_eagerly_and_under_the_debuggers():
    expected = one_by_one(X[0], TABLES[0])
    with jax.debug_nans(), jax.checking_leaks():
        assert_close(gradients(X[0], TABLES[0]), expected)
    error, got = jax.jit(checkify.checkify(gradients, checkify.nan_checks))(X[0], TABLES[0])
    error.throw()
    assert_close(got, expected)


@pytest.mark.slow
def test_symbolic_sizes():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 2, 8"), np.float32)
    allowed = [jax.export.DisabledSafetyCheck.custom_call(f"jax_attn_cpu_{name}") for name in ("forward", "backward")]
    exported = jax.export.export(one_by_one, disabled_checks=allowed)(shape, TABLES[0])
    assert_close(exported.call(X[0], TABLES[0]), one_by_one(X[0], TABLES[0]))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_empty_inputs(batch, queries, keys):
    inputs = make_inputs(batch, queries, keys, dim=8, dtype=np.float32)
    got = harness.run(inputs | {"score_mod": both, "learned": TABLES[0], "mask_mod": MASK_MODS[0]})
    assert got["output"].shape == inputs["d_output"].shape and not got["output"].any() and not got["d_learned"].any()


def test_learned_gradients_do_not_depend_on_the_threads():
    inputs = make_inputs(2, 200, 1300, dim=16, dtype=np.float32) | {"score_mod": both, "learned": TABLES[0]}
    results = []
    try:
        for threads in (1, 2, 7):
            native.cpu.assume_threads(threads)
            results.append(harness.run(inputs)["d_learned"])
    finally:
        native.cpu.assume_threads(0)
    assert all((each == results[0]).all() for each in results)


@pytest.mark.sweep
def test_a_reproducible_gradient_scatters_to_no_entry_twice():
    """On a GPU, XLA would add to such an entry in any order."""

    def repeats(reproducible):
        step = jax.jit(functools.partial(gradients, reproducible=reproducible))
        jaxpr = jax.make_jaxpr(functools.partial(gradients, reproducible=reproducible))(X[0], TABLES[0])
        scatters = [each.invars[1] for each in jaxpr.eqns if each.primitive.name == "scatter-add"]
        indices = jax.core.eval_jaxpr(jaxpr.jaxpr.replace(outvars=scatters), jaxpr.consts, X[0], TABLES[0])
        sizes = (each.invars[0].aval.shape[-1] for each in jaxpr.eqns if each.primitive.name == "scatter-add")
        within = [
            np.ravel(each)[np.ravel(each) < size]
            for each, size in zip(indices, sizes, strict=True)
            if np.shape(each)[-1] == 1
        ]
        return any(len(set(each)) < len(each) for each in within), step(X[0], TABLES[0])

    (ordinarily, expected), (when_asked, got) = repeats(False), repeats(True)
    assert ordinarily and not when_asked
    assert_close(got, expected)


def test_memory_is_linear():
    def temporaries(**options):
        def step(x, table):
            return harness.attention(x, x, x, learned=table if options else None, **options).sum()

        types = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(1, 16384, 8, 64), (8, 16)])
        return jax.jit(jax.grad(step, (0, 1))).lower(*types).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(score_mod=both, mask_mod=MASK_MODS[1]) < 1.2 * temporaries()
