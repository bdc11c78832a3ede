"""Meshes under JAX's other settings and tools, and on a JAX whose internals have changed."""

import contextlib
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_attn
from support.meshes import (
    AUTO,
    EXPLICIT,
    assert_trees_same,
    check_sharded,
    every_option,
    gradients,
    make_mesh,
    on_both_kinds,
    placed,
    plain,
)
from support.rings import split_over

pytestmark = pytest.mark.interface

ARRAYS = tuple(np.random.default_rng(0).standard_normal((3, 4, 16, 4, 8), np.float32))
SPEC = jax.P("data", None, "model")


def causal(implementation=None):
    return functools.partial(jax_attn.dot_product_attention, is_causal=True, implementation=implementation)


@contextlib.contextmanager
def gspmd():
    if not hasattr(jax.config, "jax_use_shardy_partitioner"):
        pytest.skip("this JAX has only Shardy")
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        yield
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("split", [{"b": "data", "n": "model", "k": "model"}, {"t": "model", "s": "model"}], ids=str)
def test_gspmd(split):
    arguments = every_option(without=("sinks", "scale")), make_mesh(AUTO, data=2, model=4), split
    check_sharded(*arguments)  # What Shardy leaves behind must not serve GSPMD.
    with gspmd():
        program = check_sharded(*arguments)
    program.assert_kernels_get(*([(2, 16, 1, 8), (2, 24, 1, 8)] if "b" in split else [(4, 4, 4, 8), (4, 24, 4, 8)]))


over_data = functools.partial(jax.shard_map, in_specs=jax.P("data"), out_specs=jax.P("data"), axis_names={"data"})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_gspmd_beside_a_manual_axis_warns():
    mesh = make_mesh(AUTO, data=2, model=4)
    with gspmd(), jax.set_mesh(mesh), pytest.warns(UserWarning, match="GSPMD cannot partition attention"):
        got = jax.jit(over_data(causal()))(*placed(mesh, SPEC, *ARRAYS))
    assert_trees_same(got, causal()(*ARRAYS))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_gspmd_puts_no_collective_among_a_rings_blocks():
    inputs, specs = plain(2, 64, heads=2, is_causal=True), {"query": jax.P("y"), "value": jax.P("z")}
    mesh, function = make_mesh(AUTO, x=2, y=2, z=2), split_over("zigzag", "x")
    with gspmd(), pytest.warns(UserWarning, match="GSPMD cannot partition attention"):
        check_sharded(inputs, mesh, {}, function=function, spec=lambda name, *_: specs.get(name, jax.P()))


@pytest.mark.parametrize(("implementation", "key_heads"), [("xla", 4), ("xla", 2), (None, 4)])
def test_a_gradient_in_a_shard_map_over_one_of_two_explicit_axes(implementation, key_heads):
    mesh, (query, *keys) = make_mesh(EXPLICIT, data=2, model=4), ARRAYS
    keys = [x[:, :, :key_heads] for x in keys]
    with jax.set_mesh(mesh):
        arrays = *placed(mesh, SPEC, query), *placed(mesh, SPEC if key_heads == 4 else jax.P("data"), *keys)
        steps = gradients(over_data(causal(implementation))), over_data(gradients(causal(implementation)))
        got = [jax.jit(step)(*arrays) for step in steps]
    assert_trees_same(got, [jax.jit(gradients(causal()))(query, *keys)] * 2)


@pytest.mark.parametrize("in_a_ring", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_shared_keys_are_summed_over_the_spmd_axis_of_a_vmap(in_a_ring):
    mesh, spec = make_mesh(AUTO, data=2, model=4), jax.P("model") if in_a_ring else jax.P(None, "model")
    attend = functools.partial(jax_attn.ring_attention, axis_name="model", is_causal=True) if in_a_ring else causal()
    layer = jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec)
    arrays = ARRAYS[0], ARRAYS[1][0], ARRAYS[2][0]
    got = jax.jit(gradients(jax.vmap(layer, (0, None, None), spmd_axis_name="data")))(*arrays)
    assert_trees_same(got, jax.jit(gradients(jax.vmap(causal("xla"), (0, None, None))))(*arrays))


@on_both_kinds
@pytest.mark.parametrize("implementation", ["xla", None])
@pytest.mark.parametrize("errors", [checkify.user_checks, checkify.all_checks], ids=["user", "all"])
def test_checkify(kind, implementation, errors):
    mesh = make_mesh(kind, data=2, model=4)
    with jax.set_mesh(mesh):
        error, got = jax.jit(checkify.checkify(gradients(causal(implementation)), errors))(*placed(mesh, SPEC, *ARRAYS))
    assert error.get() is None
    assert_trees_same(got, jax.jit(gradients(causal()))(*ARRAYS))


@on_both_kinds
@pytest.mark.filterwarnings("ignore:jax_attn falls back")
@pytest.mark.parametrize("spec", [SPEC, jax.P("data", "model")], ids=["heads", "keys"])
def test_contexts_that_end_before_compiling(kind, spec):
    options = {"sinks": np.arange(4) / 3, "key_value_seq_lengths": 11, "logits_soft_cap": 1 / 3}
    mesh, step = make_mesh(kind, data=2, model=4), jax.jit(gradients(functools.partial(causal(), **options)))
    with jax.enable_x64():
        query, *keys = (x.astype(np.float64) / 3 for x in ARRAYS)
        arrays = *placed(mesh, jax.P("data"), query), *placed(mesh, spec, *keys)
        lowered, expected = step.lower(*arrays), jax.device_get(step(query, *keys))
    compiled = lowered.compile()
    with jax.enable_x64():
        for got, truth in zip(compiled(*arrays), expected, strict=True):
            np.testing.assert_allclose(got, truth, rtol=0, atol=1e-13, strict=True)


def run_python(program, *arguments):
    prelude = """
import functools, sys
import jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
x = np.ones((2, 8, 2, 8), np.float32)
def on(kind):
    return jax.device_put(x, jax.NamedSharding(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType[kind],)), jax.P("x")))
def step(x):
    import jax_attn
    attend = functools.partial(jax_attn.dot_product_attention, is_causal=True)
    return jax.jit(jax.grad(lambda x: attend(x, x, x, sinks=x.sum((0, 1, 3))).sum()))(x)
"""
    command = [sys.executable, "-P", "-c", prelude + program, *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
    return ended


@pytest.mark.sweep
def test_a_hit_of_the_persistent_cache_logs_nothing(tmp_path):
    program = """
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
step(on("Auto")).block_until_ready()
"""
    first, second = run_python(program, tmp_path), run_python(program, tmp_path)
    assert "cache_hits" not in first.stdout and "cache_hits" in second.stdout
    assert "stack_frame" not in first.stderr + second.stderr


@pytest.mark.slow
def test_without_jaxs_internals_only_auto_meshes_fail():
    program = """
sys.modules["jax._src.custom_partitioning"] = sys.modules["jax.experimental.custom_partitioning"] = None
np.testing.assert_array_equal(step(x), step(on("Explicit")))
assert "jax_attn._core.sharding.auto" not in sys.modules
try:
    step(on("Auto"))
except NotImplementedError as error:
    print(error)
"""
    assert "Upgrade jax_attn; or use Explicit axes" in run_python(program).stdout


def test_a_private_name_that_is_gone_is_a_clear_error(monkeypatch):
    monkeypatch.delattr("jax._src.custom_partitioning._sharding_callbacks")
    x = placed(make_mesh(AUTO, data=2, model=4), SPEC, jnp.ones((2, 3, 4, 8)))[0]
    with pytest.raises(NotImplementedError, match=r"internals have changed.*_sharding_callbacks.*`jax.shard_map`"):
        causal()(x, x, x)
