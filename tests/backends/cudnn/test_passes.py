"""cuDNN's passes give this library's results, alone or beside its kernels. A stand-in computes what cuDNN would."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as jaxs_cudnn

import jax_attn
from jax_attn._backends.cuda import nvrtc
from support.cuda.programs import backward
from support.harness import Backend, assert_matches_reference, check, make_inputs
from support.layouts import HEADS_FIRST
from support.meshes import AUTO, EXPLICIT, make_mesh
from support.stand_in_driver import simulated_launches

pytestmark = pytest.mark.skipif(nvrtc.unavailable() is not None, reason="needs NVRTC")

BF16 = jnp.bfloat16
NAMED = Backend("cudnn", arch="sm_90")
ROUNDED = {"precise_gradients": False}
RNG = np.random.default_rng(0)
OPTIONS = {
    "plain": {},
    "causal window": {"is_causal": True, "local_window_size": (9, 0), "scale": 0.3},
    "lengths, and an example without keys": {
        "is_causal": True,
        "query_seq_lengths": np.array([30, 11, 30]),
        "key_value_seq_lengths": np.array([13, 40, 0]),
    },
    "key lengths alone": {"key_value_seq_lengths": np.array([13, 40, 1])},
    "bias and mask": {"bias": RNG.standard_normal((4, 30, 40)).astype(BF16), "mask": RNG.random((3, 1, 1, 40)) < 0.7},
    "bias of the keys": {"bias": RNG.standard_normal((3, 1, 1, 40)).astype(BF16)},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("is_precise", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_call_that_names_it(cudnn, options, is_precise):
    inputs = make_inputs(3, 30, 40, heads=4, key_heads=2, dim=16, value_dim=8, dtype=BF16) | options
    with NAMED.active() as launches:
        check(NAMED, inputs | {"precise_gradients": is_precise})
    assert [name for name, _ in cudnn.lowered] == ["forward", "backward"]
    assert [name.endswith("_with_remainder") for name, _ in launches] == [True] * is_precise


def test_heads_first_arrays_reach_it_as_they_are(cudnn):
    inputs = make_inputs(3, 30, 40, heads=4, key_heads=2, dim=16, value_dim=8, dtype=BF16) | ROUNDED
    with NAMED.active():
        check(NAMED, inputs | OPTIONS["lengths, and an example without keys"], layout=HEADS_FIRST)
    assert cudnn.lowered == [("forward", (3, 4, 30, 16)), ("backward", (3, 4, 30, 16))]


def test_under_vmap_with_keys_that_are_not_mapped(cudnn):
    inputs = make_inputs(3, 70, 40, heads=2, dim=16, dtype=BF16) | {"query_seq_lengths": np.array([70, 5, 31])}
    inputs |= {name: inputs[name][:1] for name in ("key", "value")}

    def attention(query, key, value):
        def one(query, length):
            return jax_attn.dot_product_attention(query, key[0], value[0], query_seq_lengths=length)

        return jax.vmap(one)(query, inputs["query_seq_lengths"])

    with NAMED.active():
        assert_matches_reference(NAMED, jax.device_get(backward(inputs, attention)), inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "ours"),
    [
        (ROUNDED, []),
        ({"sinks": np.array([1], np.float32)}, ["forward"]),
        (ROUNDED | {"d_log_sum_exp": np.ones((1, 1024, 1), np.float32)}, ["backward"]),
    ],
    ids=["both passes", "precise gradients and a sink", "a gradient of the log-sum-exp"],
)
def test_the_automatic_choice_on_blackwell(cudnn, options, ours):
    with jax_attn.use_implementation(None, arch="sm_100"), simulated_launches.simulate() as launches:
        check(Backend("cuda"), make_inputs(1, 1024, heads=1, dim=16, dtype=BF16) | {"is_causal": True} | options)
    assert [name.split("_")[3] for name, _ in launches] == ours and len(cudnn.lowered) == 2 - len(ours)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_each_device_gets_its_shard(cudnn, kind):
    inputs = make_inputs(2, 70, heads=2, dim=16, dtype=BF16)
    with jax_attn.use_implementation("cudnn", arch="sm_90"), jax.set_mesh(make_mesh(kind, data=2, model=2)):
        got = jax.device_get(jax.jit(backward)(jax.device_put(inputs, jax.P("data", None, "model"))))
    assert_matches_reference(NAMED, got, inputs | {"is_causal": True})
    assert set(cudnn.lowered) == {("forward", (1, 70, 1, 16)), ("backward", (1, 70, 1, 16))}


@pytest.mark.interface
@pytest.mark.parametrize("axes", [None, EXPLICIT, "manual"], ids=str)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (ROUNDED, ["fmhaSoftmax", "fmhaSoftmaxBackward"]),
        ({}, ["fmhaSoftmaxBackward"]),
        (
            ROUNDED | {"implementation": "cudnn", "key_value_seq_lengths": 150, "bias": np.zeros((1, 1024), BF16)},
            ["fmhaScaleBiasSoftmax", "fmhaScaleBiasSoftmaxBackward"],
        ),
    ],
    ids=["rounded gradients", "precise gradients", "named"],
)
def test_jaxs_own_lowering_gives_each_pass_once(monkeypatch, options, expected, axes):
    """JAX's real lowering runs here. Only its check of the installed cuDNN version is replaced."""
    monkeypatch.setattr(jaxs_cudnn, "check_cudnn_version", lambda: 91500)
    attention = functools.partial(jax_attn.dot_product_attention, is_causal=True, **options)
    x, mesh = jax.ShapeDtypeStruct((2, 1024, 1, 16), BF16), axes and make_mesh(EXPLICIT, data=2)
    with jax_attn.use_implementation(None, arch="sm_100"), jax.set_mesh(mesh):
        if axes:
            x = x.update(sharding=jax.NamedSharding(mesh, jax.P("data")))
        if axes == "manual":
            attention = jax.shard_map(attention, out_specs=jax.P("data"))
        arrays = dict.fromkeys(("query", "key", "value", "d_output"), x)
        text = (
            jax.jit(functools.partial(backward, attention=attention)).trace(arrays).lower(lowering_platforms=("cuda",))
        )
    text = text.as_text()
    assert sorted(re.findall(r"custom_call @\"?__cudnn\$(\w+)", text)) == expected
    assert text.count("jax_attn_cuda_launch") == 2 - len(expected) and "CustomSPMDPartitioning" not in text
    assert ("PADDING_CAUSAL" in text) == ("bias" in options) and "CAUSAL" in text
