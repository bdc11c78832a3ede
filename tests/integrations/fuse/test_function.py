"""The fused function's arguments and results, its report and its warnings."""

import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._integrations import kernels
from support.fusing import INPUTS, attention, causal, largest_error, masked_attention, output_of, scores_of

pytestmark = pytest.mark.interface


def model(inputs, layers, *, name="model", options=None):
    """Its docstring."""
    x = inputs["query"]
    for _ in range(layers):
        scores = scores_of(x, inputs["key"])
        weights = jax.nn.softmax(jnp.where(causal(), scores, -1e9))  # The fused line.
        x = output_of(weights, inputs["value"])
    weights = jax.nn.softmax(scores_of(x, x), axis=2)  # The other line.
    return {"output": output_of(weights, x), "name": name, "options": options, "key": inputs["key"]}


ARRAYS = dict(zip(("query", "key", "value"), INPUTS, strict=True))


def line_with(comment):
    lines, first = inspect.getsourcelines(model)
    return f"{__file__}:{first + next(at for at, line in enumerate(lines) if comment in line)} (model)"


def test_arguments_and_results_may_be_anything():
    fused, options = jax_attn.fuse(model), object()
    result, expected = (each(ARRAYS, 2, name="other", options=options) for each in (fused, model))
    assert (result["name"], result["options"]) == ("other", options) and result["key"] is ARRAYS["key"]
    assert largest_error(result["output"], expected["output"]) < 1e-5
    assert (fused.__name__, fused.__doc__, inspect.signature(fused)) == (
        "model",
        "Its docstring.",
        inspect.signature(model),
    )
    jitted = jax.jit(jax_attn.fuse(lambda inputs, layers: model(inputs, layers)["output"]), static_argnames="layers")
    assert largest_error(jitted(ARRAYS, 2), expected["output"]) < 1e-5


def test_it_decorates_a_method_and_sees_the_objects_changes():
    class Layer:
        factor = 1

        @jax_attn.fuse
        def __call__(self, *inputs):
            return self.factor * masked_attention(*inputs)

    layer = Layer()
    first, layer.factor = layer(*INPUTS), 2
    np.testing.assert_array_equal(layer(*INPUTS), 2 * first)
    assert layer.__call__.explain(*INPUTS).sites[0].implementation == "cpu"


def test_changes_to_lists_and_dicts_reach_the_caller():
    def function(batch):
        batch["cache"].append(masked_attention(batch.pop("query"), batch[1], batch[None]))
        return list(batch)

    def run(function):
        cache = [object]
        batch = {"query": INPUTS[0], None: INPUTS[2], 1: INPUTS[1], "cache": cache}
        assert function(batch) == list(batch) == [None, 1, "cache"] and batch["cache"] is cache
        assert cache[0] is object
        return cache[1:]

    assert largest_error(run(jax_attn.fuse(function)), run(function)) < 1e-5
    arrays = dict(ARRAYS)
    jax_attn.fuse(lambda x: x.update(query=masked_attention(**x))).explain(arrays)
    assert arrays["query"] is ARRAYS["query"]


def test_indexing_a_numpy_argument_gets_the_remedy():
    with pytest.raises(jax.errors.TracerArrayConversionError, match="device_put"):
        jax_attn.fuse(lambda table: table[jnp.arange(3)])(np.ones(5))


def test_what_is_not_a_function_is_refused():
    with pytest.raises(TypeError, match=r"`function` must be callable.*got dict"):
        jax_attn.fuse(ARRAYS)


def test_the_report_names_each_line_and_what_runs_or_why_not():
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), ARRAYS)
    assert str(jax_attn.fuse(model).explain(shapes, layers=2)).splitlines() == [
        "2 of 3 fused",
        f"  {line_with('The fused line')}: runs on cpu, as float32 [batch=2, heads=4, kv_heads=4, q_len=40, kv_len=40],"
        " with is_causal (2 times)",
        f"  {line_with('The other line')}: not fused, because the softmax and the second product do not run over the "
        "same axes",
    ]


def test_the_line_is_the_models_and_not_a_helpers():
    def helper(scores):
        return jax.jit(jax.nn.softmax)(scores)

    def function(query, key, value):
        weights = helper(scores_of(query, key))
        return output_of(weights, value)

    (site,) = jax_attn.fuse(function).explain(*INPUTS).sites
    assert site.source.startswith(f"{__file__}:{function.__code__.co_firstlineno + 1} ")


def only_warning(function, *arguments):
    fused = jax_attn.fuse(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fused.explain(*arguments)
        fused(*arguments)
        jax.eval_shape(lambda: jax.tree.leaves(fused(*arguments))[0])
    (warning,) = caught
    assert warning.filename == __file__
    return str(warning.message)


def test_a_function_in_which_nothing_is_fused_warns_once_with_the_nearest_miss():
    assert "found no softmax in `sin`" in only_warning(jnp.sin, INPUTS[0])
    message = only_warning(model, ARRAYS, 0)
    assert f"changes nothing in `model`. The nearest miss is at {line_with('The other line')}" in message
    assert "does not reach a matrix product" in only_warning(
        lambda x: jax.nn.softmax(x)[..., None] * x[..., None, :], INPUTS[0]
    )


@pytest.mark.parametrize(
    "differentiate",
    [
        jax.grad,
        lambda f: jax.jit(jax.grad(jax.jit(f))),
        lambda f: lambda *x: jax.jvp(f, x, x),
        lambda f: jax.grad(jax.checkpoint(f)),
    ],
    ids=["grad", "jitted", "jvp", "checkpoint"],
)
def test_a_differentiated_function_warns_with_the_remedy(differentiate):
    function = differentiate(lambda *inputs: jnp.sin(masked_attention(*inputs)).sum())

    def with_another_site(*inputs):
        return function(*inputs), masked_attention(*inputs)

    assert "`jax.grad(jax_attn.fuse(f))`" in only_warning(with_another_site, *INPUTS)
    with warnings.catch_warnings(action="ignore"):
        assert largest_error(jax_attn.fuse(function)(*INPUTS), function(*INPUTS)) < 1e-5


def quantised_before_the_division(query, key, value):
    weights = jnp.exp(scores_of(query, key))
    output = output_of(weights, value).astype(np.int8).astype(np.float32)
    return output / weights.sum(axis=-1).swapaxes(1, 2)[..., None]


def router(tokens, weights, experts):
    return jnp.einsum("bte,bted->btd", jax.nn.softmax(jnp.matmul(tokens[:, :, 0], weights[0, 0].T)), experts)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (attention(after=jnp.sqrt), "pass through `sqrt` after the softmax"),
        (attention(lambda s: jnp.cumsum(s, axis=-1)), "do not come from a matrix product"),
        (attention(lambda s: s.astype(jnp.float8_e4m3fn).astype(s.dtype)), "float8"),
        (lambda *x: attention()(*(each[:, :1] for each in x)), "only one key"),
        (quantised_before_the_division, "not divided by their sum"),
        (router, "nothing to gain"),
        (jax.custom_batching.sequential_vmap(attention()), "inside `custom_vmap_call`"),
    ],
    ids=["sqrt", "cumsum", "float8", "one key", "quantised", "router", "unknown call"],
)
def test_each_miss_has_its_reason(function, reason):
    assert reason in only_warning(function, *INPUTS)


def test_what_has_no_kernel_stays_unless_plain_jax_is_asked_for():
    with jax.enable_x64():
        inputs = [x.astype(np.float64) for x in INPUTS]
        assert "no kernel serves it (" in only_warning(masked_attention, *inputs)
        with jax_attn.use_implementation("blockwise"):
            assert largest_error(jax_attn.fuse(masked_attention)(*inputs), masked_attention(*inputs)) < 1e-13


def test_layers_that_are_alike_are_traced_once(monkeypatch):
    calls, kernel_for = [], kernels.kernel_for
    monkeypatch.setattr(kernels, "kernel_for", lambda *arguments: calls.append(1) or kernel_for(*arguments))
    arrays = {name: x[..., :5] for name, x in ARRAYS.items()}  # A size that no other test has traced.
    jax.jit(jax_attn.fuse(lambda arrays: model(arrays, 24)["output"])).trace(arrays)
    assert len(calls) == 2  # The first layer's queries have another layout.


def test_an_empty_report_of_patch_points_here():
    with jax_attn.patch(report=True) as patch:
        masked_attention(*INPUTS)
    assert "jax_attn.fuse" in str(patch)
