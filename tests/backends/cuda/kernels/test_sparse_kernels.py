"""The kernels of sparse attention: what they load and add, what ptxas says of them, and who gets them."""

import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._backends.cuda import nvrtc
from jax_attn._tools.cli.calls import SparseCall
from jax_attn._tools.cli.kernels import launches_of
from support import harness, pools, reference
from support.harness import SM80, SPLIT_TF32, Backend, check, run
from support.pools import FLOAT8, INT8, Pool
from support.sparse import as_latent, every_sparse_option, random_lists, sparse_inputs

pytestmark = [pytest.mark.skipif(nvrtc.unavailable() is not None, reason="needs NVRTC"), pytest.mark.slow]
sweep = pytest.mark.sweep
BF16 = jnp.bfloat16
ON_SM86, ON_HOPPER = Backend("cuda_sm80", arch="sm_86"), Backend("cuda_sm80", arch="sm_90")
LATENT = {"head_dim": 576, "value_head_dim": 512, "latent": True}


def visible_places(inputs):
    """[B,K,T]: how many places of each list have a key that its query sees."""
    (batch, queries, _, _), (_, keys, key_heads, _) = inputs["query"].shape, inputs["key"].shape
    is_visible = reference.visibility(batch, queries, keys, inputs)[0]
    return (reference.times_chosen(batch, queries, key_heads, keys, inputs) * is_visible).sum(axis=-1)


@pytest.mark.parametrize(
    ("family", "sizes", "is_latent", "loads"),
    [
        (SM80, {"heads": 32, "key_heads": 2, "dim": 64}, False, 1),
        (ON_HOPPER, {"heads": 64, "dim": 576, "value_dim": 512}, True, 1),
        pytest.param(ON_HOPPER, {"heads": 16, "dim": 128, "block_size": 5}, False, 1, marks=sweep),
        pytest.param(ON_SM86, {"heads": 128, "dim": 128}, False, 1, marks=sweep),
        pytest.param(SM80, {"heads": 7, "dim": 256}, False, 1, marks=sweep),
        pytest.param(SM80, {"heads": 64, "dim": 576, "value_dim": 512}, True, 1, marks=sweep),
        # The outputs of 128 such heads would fill a multiprocessor's registers, and 64 do not fit 99 KiB beside keys.
        pytest.param(ON_HOPPER, {"heads": 128, "dim": 576, "value_dim": 512}, True, 2, marks=sweep),
        pytest.param(ON_SM86, {"heads": 64, "dim": 576, "value_dim": 512}, True, 2, marks=sweep),
    ],
    ids=str,
)
def test_each_chosen_key_is_loaded_once_for_its_group(family, sizes, is_latent, loads):
    """Hidden keys are not loaded at all. Each loaded key gets one addition, in whole sectors."""
    block_size = sizes.get("block_size", 1)
    inputs = sparse_inputs(1, 2, 90, count=50 // block_size, dtype=BF16, **sizes) | {
        "is_causal": True,
        "query_offset": 70,
    }
    # Without repeats, whose additions could share a sector.
    entries = np.random.default_rng(0).random((*inputs["indices"].shape[:-1], 100 // block_size)).argsort()
    inputs["indices"] = entries[..., : 50 // block_size].astype(np.int32)
    with family.active() as launches:
        check(family, as_latent(inputs) if is_latent else inputs)
    (_, forward), (_, backward) = launches
    places = visible_places(inputs)
    assert 0 < places.min() <= places.max() < 50
    features = loads * places.sum() * (inputs["key"].shape[-1] + inputs["value"].shape[-1] * (not is_latent))
    assert forward.copied_bytes == 2 * features + inputs["query"].nbytes
    assert backward.copied_bytes == forward.copied_bytes + inputs["d_output"].nbytes
    assert backward.added_bytes == 4 * features == 32 * backward.added_sectors
    for name, report in launches:
        assert not [line for line in report.bank_conflicts.values() if line.excess_wavefronts], name


def test_tiles_without_a_visible_key_are_skipped():
    inputs = sparse_inputs(1, 1, 90, heads=32, key_heads=2, dim=64, count=32, dtype=BF16) | {"is_causal": True}
    inputs["query_offset"] = 70

    def products(indices):
        with SM80.active() as launches:
            run(inputs | {"indices": indices})
        return [sum(n for name, n in report.instructions.items() if name.startswith("mma")) for _, report in launches]

    empty, hidden = np.full_like(inputs["indices"], -1), np.full_like(inputs["indices"], 80)
    assert products(np.concatenate([empty, inputs["indices"], hidden], axis=-1)) == products(inputs["indices"])


def test_a_long_list_is_split_between_blocks():
    inputs = sparse_inputs(1, 1, 300, heads=4, count=130, block_size=7, dtype=BF16)
    inputs["indices"][..., 20:60] = -1  # A whole split is empty.
    inputs |= {"sinks": np.ones(4, np.float32), "return_weights": True}
    with SM80.active(seed=3):
        assert "lists split 7 ways" in harness.details(inputs)
        check(SM80, inputs)


@pytest.mark.parametrize("is_latent", [False, pytest.param(True, marks=sweep)])
def test_fixed_point_sums_hold_rows_of_any_size(is_latent):
    """Three queries choose their own keys, with cotangents 2**40 apart. A fourth adds many equal terms to one key."""
    inputs = sparse_inputs(1, 4, 13, count=63, dtype=np.float32) | {"reproducible": True}
    inputs["indices"][0, :3, 0] = 4 * np.arange(3)[:, None] + np.arange(63) % 4
    inputs["indices"][0, 3] = 12
    inputs["d_output"] *= np.exp2([-40, 0, 40, 0], dtype=np.float32)[:, None, None]
    inputs = as_latent(inputs) if is_latent else inputs
    with SM80.active() as launches:
        first = check(SM80, inputs)
    assert len(launches) == 3 and not any(report.unordered_additions for _, report in launches)
    with SM80.active(seed=7):
        again = run(inputs)
        inputs["d_output"][0, 1, 5, 3] = np.inf
        spoiled = run(inputs)["d_key"][0]
    np.testing.assert_equal(again, first)
    assert np.isnan(spoiled[4:8]).all()
    np.testing.assert_array_equal(np.delete(spoiled, range(4, 8), 0), np.delete(first["d_key"][0], range(4, 8), 0))


@pytest.mark.parametrize("reproducible", [False, pytest.param(True, marks=sweep)])
def test_examples_that_share_keys_add_to_one_gradient(reproducible):
    """The keys are shared along one batch axis, and the values and the lists along the other."""
    inputs = sparse_inputs(6, 2, 50, dtype=BF16) | {"reproducible": reproducible}
    sources = {"key": np.arange(6) % 3, "value": np.arange(6) // 3, "indices": np.arange(6) // 3}
    inputs |= {name: inputs[name][:3] if name == "key" else inputs[name][:2] for name in sources}

    def with_vmap(query, key, value, indices, **options):
        def of_three(query, value, indices):
            return jax_attn.sparse_attention(query, key, value[None], indices[None], **options)

        results = jax.vmap(of_three)(query.reshape(2, 3, *query.shape[1:]), value, indices)
        return [x.reshape(6, *x.shape[2:]) for x in results]

    with SM80.active():
        got = run(inputs, function=with_vmap)
    expected = reference.attention(**inputs | {name: inputs[name][at] for name, at in sources.items()}).values
    for name, x in got.items():
        wanted = expected[name]
        if (at := sources.get(name.removeprefix("d_"))) is not None:
            wanted = np.stack([wanted[at == example].sum(axis=0) for example in range(len(x))])
        np.testing.assert_allclose(x.astype(float), wanted, rtol=0, atol=2**-7 * abs(wanted).max(), err_msg=name)


@sweep
@pytest.mark.parametrize("family", [SPLIT_TF32, ON_SM86, ON_HOPPER], ids=["split TF32", "sm_86", "sm_90"])
@pytest.mark.parametrize(("heads", "dim", "value_dim"), [(3, 19, 12), (128, 64, 64), (48, 192, 128), (16, 320, 256)])
@pytest.mark.parametrize("is_latent", [False, True])
def test_other_gpus_and_precisions(family, heads, dim, value_dim, is_latent):
    inputs = sparse_inputs(
        2, 3, 70, heads, count=20, block_size=3, dim=dim, value_dim=value_dim, dtype=family.dtypes[0]
    )
    inputs |= every_sparse_option(inputs)
    with family.active(seed=heads):
        check(family, as_latent(inputs) if is_latent else inputs)


@pytest.mark.parametrize(
    ("more", "bytes_of_a_token"),
    [
        ({"heads": 6, "stored": INT8, "scales": "tokens", "layers": 3}, 2 * 32),
        pytest.param({"heads": 32, "page_size": 5}, 2 * 32 * 2, marks=sweep),
        pytest.param({"stored": FLOAT8, "scales": "heads", "latent": True, "value_dim": 16}, 32, marks=sweep),
        pytest.param({"heads": 64, "key_heads": 1, "dim": 576, "value_dim": 512, "latent": True}, 1152, marks=sweep),
    ],
    ids=str,
)
def test_a_decoding_step_reads_only_its_chosen_keys(more, bytes_of_a_token):
    """The pages before the window have been freed, and the table's entries beyond a length are out of range."""
    pool = Pool([300, 50, 9], [1, 1, 1], dtype=BF16, **more)
    pool.free_before(200)
    indices = random_lists(3, 1, pool.dense["key"].shape[2], 20, 300, block_size=3)
    indices[..., 0] = pool.lengths[:, None, None] // 3 - 1
    options = {"indices": indices, "block_size": 3, "local_window_size": (200, 0), "return_weights": True}
    with SM80.active() as launches:
        results = pools.run(pool.padded() | options)
    pool.assert_right(SM80, dict(zip(harness.results_of(options), results, strict=True)), **options)
    placing = {"key_value_seq_lengths": pool.lengths, "causal_alignment": "bottom_right", "is_causal": True}
    places = visible_places(pool.dense | placing | options).sum()
    assert launches[0][1].copied_bytes == places * bytes_of_a_token + pool.dense["query"].nbytes


SIZES = {
    "16 heads of 128": {},
    "64 latent heads": {"heads": 64, **LATENT},
    "128 latent heads": {"heads": 128, **LATENT},
    "16 latent heads": LATENT,
    **{f"{heads} heads of {dim}": {"heads": heads, "head_dim": dim} for heads in (4, 64, 128) for dim in (64, 256)},
    "float32": {"dtype": "float32"},
    "split TF32": {"dtype": "float32", "precision": "highest"},
    "decoding": {"batch": 2, "query_length": 1, "key_length": 8192},
}
OPTIONS = {
    "causal": {"options": ("causal",)},
    "all": {
        "options": ("window", "lengths", "offset", "segments", "soft-cap", "sinks", "traced-scale", "reproducible"),
        "return_weights": True,
    },
}
_IN_CI = [("sm_86", "16 heads of 128", "causal"), ("sm_90", "128 latent heads", "causal")]


@pytest.mark.parametrize(
    ("arch", "sizes", "options"),
    [
        case if case in _IN_CI else pytest.param(*case, marks=sweep)
        for case in itertools.product(["sm_80", "sm_86", "sm_90"], SIZES, OPTIONS)
    ],
)
def test_no_kernel_spills(arch, sizes, options):
    launches = launches_of(SparseCall(key_heads=1, **SIZES[sizes], **OPTIONS[options]), arch)
    assert len(launches) == (2 if options == "causal" else 4)
    for kernel in (launch.kernel for launch in launches):
        assert (kernel.spill_bytes, kernel.stack_bytes, kernel.advisories) == (0, 0, ()), kernel.name


def explained(arch, **sizes):
    with jax_attn.use_implementation(None, arch=arch):
        found = []
        jax.eval_shape(lambda: found.append(jax_attn.explain(**SparseCall(key_heads=1, **sizes).arguments())))
    return found[0]


def test_hopper_gets_them_without_a_warning():
    with warnings.catch_warnings(action="error"):
        answer = explained("sm_90", heads=128, options=("reproducible",), return_weights=True, **LATENT)
    assert answer.implementation == "cuda_sm80"
    for words in ("64 of a query's heads in 64 rows x 32 gathered keys", "a second kernel", "in fixed point"):
        assert words in str(answer)


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ({"head_dim": 640}, "head dims go up to 576 and 512"),
        ({"dtype": "float32", **LATENT}, "fits this GPU's shared memory"),
        ({"indices": 2**20, "block_size": 2**10, "batch": 1, "query_length": 1, "key_length": 2000}, r"below 2\*\*30"),
    ],
)
def test_what_they_cannot_serve_is_refused(sizes, reason):
    with pytest.raises(NotImplementedError, match=reason):
        launches_of(SparseCall(key_heads=1, **sizes), "sm_86")
