"""Outside `jit`, a call on a mesh is a few programs, which the same call finds again."""

import functools

import jax
import numpy as np
import pytest
from jax import P

import jax_attn
from support.compilations import compilations
from support.meshes import AUTO, EXPLICIT, make_mesh, placed, sweep

slow = pytest.mark.slow
TOKENS = P("data", "context")
ARRAYS = np.random.default_rng(0).standard_normal((3, 2, 16, 4, 8), np.float32)
DOCUMENTS = np.arange(32).reshape(2, 16) // 5
FUNCTIONS = {
    "score_mod": lambda score, batch, head, query, key: score + 0.1 * (query - key).astype(score.dtype),
    "mask_mod": lambda batch, head, query, key: (query + key + batch) % 3 != 1,
}


def layer(method, **options):
    module = jax_attn.linen.DotProductAttention(context_parallel=method, context_axis=method and "context")
    return functools.partial(module.apply, {}, **options)


CALLS = {
    "sharded call": lambda *arrays: jax_attn.dot_product_attention(*arrays, is_causal=True),
    "zigzag order": lambda x, *_: jax_attn.from_zigzag(jax_attn.to_zigzag(x, 2, axis=1), 2, axis=1),
    "ring": lambda *arrays: layer("ring", is_causal=True)(*arrays),
    "zigzag": lambda *arrays: layer("zigzag", query_segment_ids=DOCUMENTS, **FUNCTIONS)(*arrays),
    "ulysses": lambda *arrays: layer("ulysses", is_causal=True)(*arrays),
}
QUICK = [("sharded call", AUTO, False), ("zigzag order", AUTO, False), ("zigzag order", EXPLICIT, False)]
SLOW = [
    ("sharded call", EXPLICIT, True),
    ("zigzag", EXPLICIT, False),
    ("ulysses", AUTO, True),
]
CASES = [
    (name, kind, differentiated) for name in CALLS for kind in (AUTO, EXPLICIT) for differentiated in (False, True)
]


@pytest.mark.parametrize(
    ("name", "kind", "differentiated"),
    [pytest.param(*case, marks=[] if case in QUICK else slow if case in SLOW else sweep) for case in CASES],
)
def test_a_repeated_call_compiles_nothing(name, kind, differentiated):
    call = jax.grad(lambda *arrays: CALLS[name](*arrays).sum()) if differentiated else CALLS[name]
    mesh = make_mesh(kind, data=2, context=2)
    arrays = placed(mesh, TOKENS, *ARRAYS)
    with jax.set_mesh(mesh):
        call(*arrays)
        with compilations() as again:
            call(*arrays)
    assert not again


@slow
def test_a_ring_adds_no_program_to_an_eager_shard_map():
    """There JAX may compile every operation anew at each call, whatever it is. So the ring's steps must stay in one."""
    mesh = make_mesh(AUTO, data=2, context=2)
    ring = functools.partial(jax_attn.ring_attention, axis_name="context", is_causal=True)
    arrays = placed(mesh, TOKENS, *ARRAYS)

    def programs(function):
        call = jax.shard_map(function, mesh=mesh, in_specs=TOKENS, out_specs=TOKENS)
        call(*arrays)
        with compilations() as again:
            call(*arrays)
        return len(again)

    assert programs(ring) <= programs(jax_attn.dot_product_attention)


@slow
def test_checkpoint_does_not_take_a_split_call_apart():
    mesh = make_mesh(AUTO, data=2, context=2)
    gradient, arrays = (
        jax.grad(lambda *arrays: jax.checkpoint(CALLS["ring"])(*arrays).sum()),
        placed(mesh, TOKENS, *ARRAYS),
    )
    with jax.set_mesh(mesh):
        gradient(*arrays)
        with compilations() as again:
            gradient(*arrays)
    assert not again
