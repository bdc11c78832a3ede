"""What keeps `batch_invariant=True` true above the kernels: the choice, the tuner's candidates, meshes and refusals."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._api.attention import prepare_call
from jax_attn._backends.cuda.gpus import capability_of
from jax_attn._core import tuned
from jax_attn._problem import Problem, Target
from jax_attn._problem.passes import FORWARD
from support.harness import make_inputs
from support.invariance import assert_same_bits
from support.meshes import AUTO, make_mesh, on_both_kinds

attend = functools.partial(jax_attn.dot_product_attention, batch_invariant=True, is_causal=True)
X = make_inputs(2, 16, dim=8, dtype=np.float32)["query"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"implementation": "xla"}, NotImplementedError, "xla: the order of its sums .* `batch_invariant`"),
        ({"implementation": "blockwise"}, NotImplementedError, "blockwise: the order of its sums"),
        ({"query_segment_ids": np.zeros((2, 16), int)}, NotImplementedError, "Call `varlen_attention`"),
        ({"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}, ValueError, "cannot go with dropout"),
        ({"batch_invariant": "yes"}, TypeError, "`batch_invariant` must be True or False"),
    ],
)
def test_what_cannot_be_invariant_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        attend(X, X, X, **options)


def test_it_never_falls_back_to_plain_jax():
    with jax.enable_x64(), pytest.raises(NotImplementedError, match=r"(?s)`batch_invariant=True` needs.*not float64"):
        attend(*[X.astype(np.float64)] * 3)


def test_a_ring_and_a_rolling_cache_refuse_it():
    ring = functools.partial(jax_attn.ring_attention, axis_name="context", batch_invariant=True)
    spec = jax.P(None, "context")
    with pytest.raises(NotImplementedError, match="A ring sums"):
        jax.shard_map(ring, mesh=make_mesh(AUTO, context=2), in_specs=spec, out_specs=spec)(X, X, X)
    cache = jax_attn.KVCache.create(X.shape, spec=jax_attn.CacheSpec("rolling", slots=32)).append(X, X)
    with pytest.raises(NotImplementedError, match="A rolling cache cannot serve `batch_invariant`"):
        cache.attend(X, local_window_size=(3, 0), batch_invariant=True)


@on_both_kinds
@pytest.mark.parametrize("queries", [1, 64])
def test_a_mesh_changes_no_bit(kind, queries):
    """Beside one query, sharded keys would otherwise stay where they are, and their parts be merged."""
    inputs = make_inputs(2, queries, 640, heads=4, dim=8, dtype=np.float32)
    arrays, mesh = [inputs[name] for name in ("query", "key", "value")], make_mesh(kind, data=2, context=4)
    specs = [jax.P("data", "context" if x.shape[1] > 1 else None) for x in arrays]
    step = jax.jit(functools.partial(attend, causal_alignment="bottom_right", return_residual=True))
    assert_same_bits(step(*jax.device_put(arrays, [jax.NamedSharding(mesh, spec) for spec in specs])), step(*arrays))


def forward_candidates(target, queries, dim, value_dim, dtype, **options):
    shapes = [(1, queries, 32, dim), (1, 4096, 4, dim), (1, 4096, 4, value_dim)]
    found = []

    def trace(*arrays):
        config, arrays, _ = prepare_call(*arrays, batch_invariant=True, **options)
        found.extend(tuned.candidates(Problem.create(config, target, arrays), FORWARD)[0])

    jax.eval_shape(trace, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    assert found
    return [{"implementation": name, **dict(settings)} for name, settings in found]


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_90", "sm_100"])
def test_every_cuda_candidate_sums_in_one_order(arch):
    """Whatever the shapes and options, so that neither the default nor the tuner can change a row's bits."""
    target, heavy = (
        Target("cuda", capability_of(arch)),
        {"bias": np.zeros(4096, np.float32), "alibi_slopes": np.ones(32)},
    )
    sizes = [(dims, jnp.bfloat16) for dims in [(64, 64), (128, 128), (192, 128), (256, 256), (576, 512)]]
    for dims, dtype in [*sizes, ((64, 64), np.float32), ((256, 256), np.float32)]:
        calls = [(1, {}), (8, heavy), (4096, {}), (4096, heavy)]
        found = [x for queries, options in calls for x in forward_candidates(target, queries, *dims, dtype, **options)]
        assert {(x["implementation"], x["keys"], x["splits"]) for x in found} == {("cuda_sm80", found[0]["keys"], 1)}


def test_every_cpu_candidate_has_one_instruction_set():
    found = [x for queries in (1, 4096) for x in forward_candidates(Target("cpu"), queries, 64, 64, jnp.bfloat16)]
    assert len({x["instruction_set"] for x in found}) == 1


@pytest.mark.interface
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_rotates_one_token_as_it_does_many(interleaved):
    """With XLA's optimisations, which the other tests turn off."""
    x, options = make_inputs(2, 300, heads=1, dtype=np.float32)["query"], {"xla_backend_optimization_level": 3}
    rotate = jax.jit(
        functools.partial(jax_attn.apply_rope, interleaved=interleaved, scale=1.3), compiler_options=options
    )
    assert_same_bits([rotate(x[1:, 299:], np.array([[299]]))], [rotate(x, np.arange(300))[1:, 299:]])
