"""Eager calls run few programs, and compile none when repeated with other values. Each compile is slow, and leaks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._api import varlen as varlen_module
from jax_attn._core import same_program
from jax_attn._problem.tuning import Candidate, Winner
from support.compilations import compilations

pytestmark = pytest.mark.interface
BF16 = jnp.bfloat16

# The public names that have no case here, and why.
ELSEWHERE = {
    "CacheSpec": "a value, which compiles nothing; tests/nn repeats decoding over each kind of cache",
    "ring_attention": "it needs a mesh: see tests/core/sharding",
    "patch": "it needs other libraries: see tests/integrations/patch",
    "tune": "compiling candidates is its purpose",
    "fuse": "it traces at each call: see tests/integrations/fuse",
    **dict.fromkeys(("AttentionResult", "Explanation", "Patch", "PatchedCall"), "the type of a result"),
    **dict.fromkeys(("Fused", "FusedSite", "FuseReport", "PassCost"), "the type of a result"),
}


def normal(n, *shape, dtype=np.float32):
    """Call `n` gets other values than the one before, in a new array."""
    return jnp.asarray(np.random.default_rng([n, *shape]).standard_normal(shape).astype(dtype))


def attend(n, dtype=np.float32, **options):
    return jax_attn.dot_product_attention(*[normal(n, 2, 8, 2, 8, dtype=dtype)] * 3, **options)


def with_options(n, **more):
    arrays = {"bias": normal(n, 8, 8), "mask": normal(n, 2, 1, 8, 8) > -1, "sinks": normal(n, 2), "scale": normal(n)}
    integers = {"query_seq_lengths": [8, n], "key_value_seq_lengths": np.array([n, 7]), "query_offset": n}
    constants = {"is_causal": True, "local_window_size": (3, 0), "logits_soft_cap": 5.0, "return_residual": True}
    dropout = {"dropout_rate": 0.1, "dropout_rng": jax.random.key(n)}
    segments = {"query_segment_ids": np.arange(8) // (n + 1) << 40, "alibi_slopes": jax_attn.alibi_slopes(2)}
    return attend(n, BF16, **arrays, **integers, **constants, **dropout, **segments, **more)


def functions(table, n):
    """New lambdas, which close over new values."""
    return {
        "score_mod": lambda score, b, h, q, k: jnp.tanh(score) * (n + 2) + table[h, (k - q).clip(-2, 1)] + table[b, q],
        "mask_mod": lambda b, h, q, k: (q // (n + 2) >= k % 3) | (table[0, k] > 0),
    }


def functions_with_rules(table, n):
    """Each of these is traced to an equation that holds a jaxpr of its own."""

    @jax.custom_jvp
    def smooth(x):
        return jnp.sin(x)

    @jax.custom_vjp
    def halved(x):
        return x

    smooth.defjvps(lambda tangent, _, x: tangent * jnp.cos(x))
    halved.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent / 2,))

    def score_mod(score, b, h, q, k):
        return smooth(score) + halved(jax.nn.softplus(smooth(table[h, q]))) * jax.jit(lambda x: x * 2)(table[h, k])

    return {"score_mod": score_mod}


def squared(_, x):
    return x * x


def functions_with_control_flow(table, n):
    """JAX itself compiles an eager loop again for each new body, and for each gradient. So this has neither."""

    def score_mod(score, b, h, q, k):
        of_query = jax.lax.cond(q > n, lambda: table[h, q], lambda: table[b, 0])
        of_key = jax.lax.fori_loop(0, 2, squared, table[h, k])
        return score * of_query + of_key

    return {"score_mod": score_mod, "mask_mod": lambda b, h, q, k: jnp.searchsorted(jnp.array([2, 5]), k) <= q}


def gradient_of(make_functions, n):
    def loss(query, table):
        return jax_attn.dot_product_attention(query, query, query, **make_functions(table, n)).sum()

    return jax.grad(loss, (0, 1))(normal(n, 2, 8, 2, 8), normal(n, 2, 8))


def self_attention(x):
    return jax_attn.dot_product_attention(x, x, x, is_causal=True)


def varlen(n, *bounds, **options):
    return jax_attn.varlen_attention(*[normal(n, 8, 2, 8)] * 3, *bounds, is_causal=True, **options)


def sparse(n):
    indices = np.random.default_rng(n).integers(-1, 4, (2, 8, 1, 3))
    return jax_attn.sparse_attention(*[normal(n, 2, 8, 2, 8)] * 3, indices, block_size=2, return_weights=True)


def ranked(x, n):
    options = {"relu": True, "block_size": 2, "is_causal": True, "key_value_seq_lengths": [8, n]}
    return jax_attn.top_keys(x, x, 3, weights=normal(n, 2, 8, 2), **options)


def places(n, ragged):
    rows = {"query_starts": np.array([0, n, 4])} if ragged else {"query_seq_lengths": [2, n % 2]}
    return {"page_table": np.array([[n, 3], [4, 5]]), "key_value_seq_lengths": [n + 4, 6], "layer": n % 2} | rows


def pool_and_tokens(n, dtype, ragged):
    return normal(n, 2, 6, 4, 2, 8, dtype=dtype), normal(n, *((4,) if ragged else (2, 2)), 2, 8, dtype=BF16)


def append(n, dtype, ragged=True, **more):
    return jax_attn.append_to_pages(*pool_and_tokens(n, dtype, ragged), **places(n, ragged), **more)


def paged(n, dtype, ragged=True, **more):
    pages, query = pool_and_tokens(n, dtype, ragged)
    return jax_attn.paged_attention(query, pages, pages, **places(n, ragged), **more)


def cache_step(n, kind, dtype, **where):
    cache = jax_attn.KVCache.create(
        (2, 8, 2, 8), spec=jax_attn.CacheSpec(kind, dtype, 32), layers=2 if "layer" in where else None
    )
    x = jax_attn.apply_rope(normal(n, 2, 3, 2, 8), cache.next_positions(3, layer=where.get("layer")))
    return cache.truncate(n).append(x, x, lengths=[n, 3], **where).attend(x, local_window_size=(3, 0), **where)


def in_blockwise(n):
    with jax_attn.use_implementation("blockwise"):
        return attend(n)


def checkpointed(n):
    saving = jax.checkpoint(self_attention, policy=jax_attn.remat_policy)
    return jax.grad(lambda x: saving(x).sum())(normal(n, 2, 8, 2, 8))


def merge(outputs):
    return jax_attn.merge_attention(outputs, outputs[..., 0])[0].sum()


slow, sweep = pytest.mark.slow, pytest.mark.sweep
# By public name: each case as a function of the call's number, and its marks.
CASES = {
    "dot_product_attention": {
        "options": (with_options, slow),
        "options on xla": (lambda n: with_options(n, implementation="xla"), sweep),
        "positions": (
            lambda n: attend(n, query_positions=np.arange(8) + n, is_causal=True, return_max_logit=True),
            slow,
        ),
        "functions": (lambda n: attend(n, **functions(normal(n, 2, 8), n)), sweep),
        "grad of functions": (lambda n: gradient_of(functions, n), slow),
        "grad of functions with rules": (lambda n: gradient_of(functions_with_rules, n), slow),
        "functions with control flow": (lambda n: attend(n, **functions_with_control_flow(normal(n, 2, 8), n)), slow),
        "vjp": (lambda n: jax.vjp(self_attention, x := normal(n, 2, 8, 2, 8, dtype=BF16))[1](x),),
        "jvp": (lambda n: jax.jvp(self_attention, *[(normal(n, 2, 8, 2, 8),)] * 2), slow),
        "hessian": (lambda n: jax.hessian(lambda x: self_attention(x).sum())(normal(n, 2, 1, 2)), sweep),
        "vmap": (lambda n: jax.vmap(self_attention)(normal(n, 3, 8, 2, 8)),),
        "vmap of functions": (lambda n: jax.vmap(lambda x: attend(n, **functions(x, n)))(normal(n, 3, 2, 8)), sweep),
    },
    "varlen_attention": {
        "": (lambda n: varlen(n, [0, n, 7]),),
        "functions": (lambda n: varlen(n, [0, n, 7], [0, 4, 8], **functions(normal(n, 2, 8), n)), slow),
    },
    "sparse_attention": {"": (sparse,)},
    "top_keys": {
        "": (lambda n: ranked(normal(n, 2, 8, 2, 8), n),),
        "grad": (lambda n: jax.grad(lambda x: ranked(x, n)[1].max())(normal(n, 2, 8, 2, 8)), slow),
    },
    "append_to_pages": {
        "bfloat16": (lambda n: append(n, BF16),),
        "padded float16": (lambda n: append(n, np.float16, ragged=False), sweep),
        "int8": (lambda n: append(n, np.int8, scales=normal(n, 2, 6, 4, 2)), slow),
        "float8": (lambda n: append(n, jnp.float8_e4m3fn, scales=n + 1.0), slow),
    },
    "paged_attention": {
        "ragged": (lambda n: paged(n, BF16, local_window_size=(3, 0)),),
        "padded int8": (lambda n: paged(n, np.int8, False, key_scales=n + 1.0, value_scales=normal(n, 2)), slow),
        "functions": (lambda n: paged(n, BF16, **functions(normal(n, 2, 8), n)), slow),
    },
    "KVCache": {
        "dense": (lambda n: cache_step(n, "dense", BF16), slow),
        "rolling": (lambda n: cache_step(n, "rolling", np.int8), sweep),
        "paged stack": (lambda n: cache_step(n, "paged", BF16, page_table=[[n % 2], [1 - n % 2]], layer=n % 2), slow),
    },
    "apply_rope": {"": (lambda n: jax_attn.apply_rope(normal(n, 2, 3, 2, 8), np.arange(3) + n, theta=n + 9), slow)},
    "merge_attention": {"grad": (lambda n: jax.value_and_grad(merge)(normal(n, 2, 4, 8)), slow)},
    "alibi_slopes": {"": (lambda n: jax_attn.alibi_slopes(6),)},
    "explain": {"": (lambda n: jax_attn.explain(*[normal(n, 2, 8, 2, 8)] * 3, **functions(normal(n, 2, 8), n)),)},
    "use_implementation": {"": (in_blockwise, slow)},
    "remat_policy": {"": (checkpointed, slow)},
    "flax_attention_fn": {"": (lambda n: jax_attn.flax_attention_fn(*[normal(n, 2, 8, 2, 8)] * 3),)},
    "to_zigzag": {"": (lambda n: jax_attn.to_zigzag(normal(n, 2, 8), 2, axis=1),)},
    "from_zigzag": {"": (lambda n: jax_attn.from_zigzag(normal(n, 2, 8), 2, axis=1),)},
}


def programs_made_by(call, n):
    with compilations() as names:
        jax.block_until_ready(call(n))
    return names


def test_a_new_program_is_seen():
    assert len(programs_made_by(jax.jit(lambda x: x + 1), 0)) == 1


def test_every_public_name_has_a_case_or_a_reason():
    assert sorted([*CASES, *ELSEWHERE]) == sorted(jax_attn.__all__)


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(call, marks=marks, id=f"{name} {label}".strip())
        for name, cases in CASES.items()
        for label, (call, *marks) in cases.items()
    ],
)
def test_a_repeated_call_compiles_nothing(call):
    call(1)
    assert programs_made_by(call, 2) == []


def first_calls():
    """With sizes that no other test has, so that each operation would be a new program."""
    x, pool, table = normal(0, 3, 7, 1, 6), normal(0, 9, 7, 1, 6), np.arange(9).reshape(3, 3)
    packed, where = normal(0, 21, 1, 6), {"page_table": table, "key_value_seq_lengths": [7, 9, 20]}
    rolling, stack = (
        jax_attn.KVCache.create((3, 21, 1, 6), spec=spec, layers=layers)
        for spec, layers in ((jax_attn.CacheSpec("rolling", np.int8, 21), None), (jax_attn.CacheSpec("paged"), 3))
    )
    in_stack = {"page_table": table[:, :2] // 2, "layer": 2}
    return {
        "varlen_attention": lambda: jax_attn.varlen_attention(packed, packed, packed, [0, 2, 9, 21], is_causal=True),
        "paged_attention": lambda: jax_attn.paged_attention(x, pool, pool, key_scales=0.5, **where),
        "append_to_pages": lambda: jax_attn.append_to_pages(pool, packed, query_starts=[0, 7, 9, 21], **where),
        "append": lambda: rolling.append(x, x, lengths=[1, 7, 3]),
        "attend": lambda: stack.attend(x, is_causal=False, **in_stack),
        "to_zigzag": lambda: jax_attn.to_zigzag(x, 3, axis=3),
    }


@pytest.mark.parametrize(
    "name", ["varlen_attention", "paged_attention", "append_to_pages", "append", "attend", "to_zigzag"]
)
def test_a_call_is_one_program(name):
    call = first_calls()[name]
    assert len(programs_made_by(lambda _: call(), 0)) == 1


def test_paged_attention_with_a_function_does_not_copy_the_pool():
    query, pool = normal(0, 1, 1, 1, 6), normal(0, 13, 3, 1, 6)
    where = {"page_table": [[4]], "key_value_seq_lengths": [2], "key_scales": normal(0, 13, 3, 1)}
    names = programs_made_by(lambda _: jax_attn.paged_attention(query, pool, pool, mask_mod=is_causal, **where), 0)
    assert names and not any("reshape" in name for name in names)


def is_causal(batch, head, query, key):
    return query >= key


def test_a_call_that_is_one_program_follows_the_tuning_file(monkeypatch):
    seen, run_call = [], varlen_module.run_call
    monkeypatch.setattr(varlen_module, "run_call", lambda config, *rest: seen.append(config) or run_call(config, *rest))
    x = normal(0, 23, 1, 6)
    for winners in ((), (), (Winner("no such device", "no such call", "forward", Candidate("cpu")),)):
        monkeypatch.setattr(same_program, "winners", lambda winners=winners: winners)
        jax_attn.varlen_attention(x, x, x, [0, 23])
    assert len(seen) == 2


@pytest.mark.parametrize("wrap", [lambda call: call, jax.jit], ids=["eager", "constants under jit"])
def test_a_call_that_is_one_program_still_raises(wrap):
    x, pool = normal(0, 2, 1, 6), normal(0, 2, 3, 4, 1, 6)
    valid = {"page_table": [[1]], "key_value_seq_lengths": [2], "layer": 1, "scales": 1.0}
    for name, value in {"page_table": [[3]], "key_value_seq_lengths": [1], "layer": 2, "scales": 0.0}.items():
        with pytest.raises(ValueError, match=f"`{name}"):
            wrap(lambda bad={name: value}: jax_attn.append_to_pages(pool, x[None], **valid | bad))()
    with pytest.raises(ValueError, match="`cu_seqlens_q` must start at 0"):
        wrap(lambda: jax_attn.varlen_attention(x, x, x, [0, 3]))()


@pytest.mark.parametrize("kind", ["dense", "rolling", "paged", "cross"])
def test_a_jitted_function_may_close_over_a_cache(kind):
    x = np.random.default_rng(0).standard_normal((1, 4, 2, 8), np.float32)
    spec = jax_attn.CacheSpec(kind, **{"slots": 16} if kind in ("rolling", "paged") else {})
    where = {"page_table": jnp.zeros((1, 1), int)} if kind == "paged" else {}
    window = {"local_window_size": (3, 0)} if kind == "rolling" else {}
    empty = jax_attn.KVCache.create((1, 16, 2, 8), spec=spec)
    cache, expected = empty.append(x, x, **where), jax_attn.dot_product_attention(x, x, x, is_causal=kind != "cross")
    for attend in (
        lambda x: cache.attend(x, **where, **window),
        lambda x: empty.append(x, x, **where).attend(x, **where, **window),
    ):
        np.testing.assert_allclose(jax.jit(attend)(x), expected, atol=1e-5)
