"""What the simulator counts and catches while it runs the kernels, through the public function and its gradient."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support import derivatives
from support.harness import SM80, SM90, Backend, check, check_equal_huge_scores, make_inputs, recipes, run
from support.ptx_simulator import SimulatorError
from support.stand_in_driver.simulated_launches import fused

BF16 = jnp.bfloat16
sweep = pytest.mark.sweep
both_families = pytest.mark.parametrize("family", [SM80, SM90], ids=str)


def without(pattern, direction, nth=None):
    """An edit that removes the matching instructions, or the n-th alone, from the forward or backward kernel."""

    def edit(ptx):
        if direction not in re.search(r"\.entry (\w+)", ptx)[1]:
            return ptx
        matches = list(re.finditer(rf"{pattern}[^;]*;", ptx))
        for match in reversed(matches if nth is None else [matches[nth]]):
            ptx = ptx[: match.start()] + ptx[match.end() :]
        return ptx

    return edit


@pytest.mark.parametrize(
    ("family", "direction", "pattern", "nth", "message"),
    [
        (SM80, "forward", "bar.sync", 0, "race on shared"),
        (SM80, "forward", "bar.sync", -1, "race on shared"),
        (SM80, "backward", "bar.sync", -1, "race on shared"),
        (SM80, "backward", "cp.async.wait_all", None, "race on shared"),
        (SM90, "forward", "bar.arrive", None, "deadlock"),
        (SM90, "forward", "bar.sync", 0, "not initialised"),
        (SM90, "forward", "mbarrier.expect_tx", 0, "wrong byte count"),
        (SM90, "forward", "setmaxnreg.dec", None, "setmaxnreg asks for more"),
        (SM90, "forward", "wgmma.wait_group", 1, "in flight"),
        (SM90, "backward", "fence.proxy.async", None, "missing fence.proxy.async"),
        (SM90, "backward", "cp.async.bulk.wait_group", None, "race on shared|in flight"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_removed_synchronisation_is_caught(family, direction, pattern, nth, message):
    with pytest.raises(SimulatorError, match=message), family.active(edit=without(pattern, direction, nth)):
        run(make_inputs(1, 300, heads=1, dtype=BF16) | {"is_causal": True})


@both_families
@pytest.mark.slow
def test_huge_scores_survive_what_ptxas_may_fuse(family):
    with family.active(edit=fused):
        check_equal_huge_scores(scale=0.3)


def matrix_instructions(family, run=run, **options):
    """The forward and the backward kernel's tensor-core work, in units of 16 x 8 x 16, whatever their tiles."""
    with family.active() as launches:
        run(make_inputs(1, 2048, heads=1, dtype=BF16) | {"is_causal": True} | options)
    widths = [
        [
            count * int(shape[1]) // 8
            for opcode, count in report.instructions.items()
            if (shape := _SHAPE.search(opcode))
        ]
        for _, report in launches
    ]
    return np.array([sum(counts) for counts in widths])


_SHAPE = re.compile(r"mma.*\.m\d+n(\d+)k16")


@sweep
@both_families
def test_work_follows_the_visible_area(family):
    documents = np.arange(2048, dtype=np.int32)[None] // 128
    columns = np.array([2 * 64 + 8, 5 * 64])  # Forward, a product with 8 columns of ones sums the rounded weights.
    everything = 2048 * 2048 * columns // (16 * 8 * 16)
    causal = matrix_instructions(family)
    assert (everything / 2 <= causal).all() and (causal <= 0.6 * everything).all()
    for options, least_saving in [
        ({"local_window_size": (64, 0)}, 3),
        ({"local_window_size": np.array([64, 0])}, 3),
        ({"local_window_size": (64, 0), "query_positions": np.arange(2048, dtype=np.int32)[None]}, 3),
        ({"query_segment_ids": documents}, 5),
        ({"mask": documents == documents.T}, 5),
        ({"query_seq_lengths": np.array([384], np.int32)}, 15),
    ]:
        counts = matrix_instructions(family, **options)
        assert (counts * least_saving <= causal).all(), options


@pytest.mark.parametrize(
    "options",
    [{}, {"local_window_size": (64, 0)}, {"query_segment_ids": np.arange(2048)[None] // 128}],
    ids=["causal", "window", "segments"],
)
@sweep
def test_the_tangent_kernel_skips_what_the_forward_kernel_skips(options):
    """The tangent kernel has five GEMMs for each tile, and the forward kernel two."""
    forward, tangent = matrix_instructions(SM80, lambda inputs: derivatives.run(inputs, ["jvp"]), **options)
    assert forward <= tangent <= 2.5 * 1.1 * forward


@sweep
@both_families
def test_a_function_skips_what_the_option_for_it_skips(family):
    ids = np.arange(2048, dtype=np.int32)[None] // 300
    for options, mask_mod in [
        ({}, lambda batch, head, query, key: key <= query),
        ({"local_window_size": (200, 0)}, lambda batch, head, query, key: (key <= query) & (query - key <= 200)),
        ({"query_segment_ids": ids}, recipes.documents(jnp.asarray(ids), jnp.zeros(ids.shape, bool))),
    ]:
        assert (
            matrix_instructions(family, is_causal=False, mask_mod=mask_mod)
            <= 1.1 * matrix_instructions(family, **options)
        ).all()


@both_families
@pytest.mark.slow
def test_a_mask_function_runs_only_on_partial_tiles(family):
    def counts(limit):
        """The tensor-core instructions and operand loads when only the keys before a traced `limit` are visible."""

        def attention(limit, **arguments):
            return jax_attn.dot_product_attention(**arguments, mask_mod=lambda batch, head, query, key: key < limit)

        with family.active() as launches:
            run(make_inputs(1, 384, heads=1, dtype=BF16) | {"limit": np.array(limit, np.int32)}, function=attention)
        found = [(opcode, count) for _, report in launches for opcode, count in report.instructions.items()]
        return [
            sum(count for opcode, count in found if re.search(pattern, opcode)) for pattern in (_SHAPE, r"nc\.[bus]32")
        ]

    (products, loads), (some_products, more_loads), (no_products, _) = counts(384), counts(100), counts(0)
    assert no_products == 0 < some_products <= products / 3
    assert loads == 0 < more_loads


@both_families
@pytest.mark.slow
def test_full_tiles_of_a_dense_mask_are_not_read(family):
    def mask_loads(mask):
        with family.active() as launches:
            run(make_inputs(1, 384, heads=1, dtype=BF16) | {"mask": mask})
        return [sum(n for op, n in report.instructions.items() if op == "ld.global.nc.u32") for _, report in launches]

    assert all(count >= 100 for count in mask_loads(np.random.default_rng(0).random((384, 384)) < 0.5))
    assert mask_loads(np.ones((384, 384), bool)) == [0, 0]


@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype"),
    [
        (128, 128, BF16),
        *(pytest.param(*dims, BF16, marks=sweep) for dims in [(64, 64), (96, 96), (192, 128), (192, 192), (256, 256)]),
        *(pytest.param(dim, dim, np.float32, marks=sweep) for dim in (64, 128)),
    ],
)
@both_families
@pytest.mark.slow
def test_no_bank_conflicts(family, dim, value_dim, dtype):
    if dtype not in family.dtypes:
        pytest.skip("this family has no such kernel")
    with family.active() as launches:
        run(make_inputs(1, 200, heads=1, dim=dim, value_dim=value_dim, dtype=dtype))
    for name, report in launches:
        assert report.bank_conflicts, name
        assert not [line for line in report.bank_conflicts.values() if line.excess_wavefronts], name


@pytest.mark.parametrize("dim", [64, 256])
@both_families
@pytest.mark.slow
def test_reproducible_leaves_no_sum_to_the_schedule(family, dim):
    inputs = make_inputs(1, 600, heads=1, dim=dim, dtype=BF16) | {"is_causal": True}

    def backward(seed, reproducible=True):
        with family.active(seed) as launches:
            d_query = run(inputs | {"reproducible": reproducible})["d_query"]
        return d_query.tobytes(), launches[-1][1]

    assert backward(0, reproducible=False)[1].unordered_additions > 0
    # One block at a time in order; then two and four at once, in any order.
    results, reports = zip(*map(backward, (0, 3, 7)), strict=True)
    assert len(set(results)) == 1
    assert not any(report.unordered_additions for report in reports)
    alone, *together = (report.instructions["ld.acquire.gpu.global.b32"] for report in reports)
    assert max(together) > alone > 0, "no block had to wait"


@both_families
def test_a_block_numbered_by_its_index_can_wait_for_one_that_never_starts(family):
    def by_index(ptx):
        atomic_id = r"atom\.global\.add\.u32\s+(%r\d+)[^;]*;"
        return re.sub(atomic_id, r"mov.u32 \1, %ctaid.x;", ptx) if "_backward_" in ptx else ptx

    inputs = make_inputs(1, 600, heads=1, dtype=BF16) | {"is_causal": True, "reproducible": True}
    with pytest.raises(SimulatorError, match="endless spin"), family.active(seed=1, edit=by_index):
        run(inputs)


@pytest.mark.parametrize(
    ("arch", "dim", "value_dim", "dtype"),
    [
        ("sm_86", 192, 128, BF16),
        *(pytest.param(arch, 256, 256, BF16, marks=sweep) for arch in ("sm_86", "sm_89", "sm_90", "sm_100", "sm_120")),
        *(pytest.param(arch, 192, 128, BF16, marks=sweep) for arch in ("sm_89", "sm_120")),
        pytest.param("sm_86", 256, 256, np.float32, marks=sweep),
    ],
)
def test_wide_heads_train_on_every_architecture(arch, dim, value_dim, dtype):
    """The simulator refuses a launch that asks for more shared memory than the architecture has."""
    backend = Backend("cuda_sm80", arch=arch)
    with backend.active() as launches:
        check(backend, make_inputs(1, 150, heads=1, dim=dim, value_dim=value_dim, dtype=dtype) | {"is_causal": True})
    assert len(launches) == 2


@both_families
@pytest.mark.slow
def test_a_block_sums_a_whole_group_of_heads_when_there_are_enough_blocks(family, small_gpu):
    inputs = make_inputs(2, 150, 260, heads=6, key_heads=2, dtype=BF16) | {"is_causal": True, "query_offset": 40}
    with family.active():
        check(family, inputs | {"query_seq_lengths": np.array([150, 70], np.int32), "reproducible": True})


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(200, 4500), (4500, 200)], ids=["keys", "queries"])
@both_families
def test_iterating_over_more_tiles_than_lanes(family, lengths, small_gpu):
    """A warp looks up 32 tiles at a time. Here most are empty, and the keys are not split."""
    short, long = np.arange(200) // 100, np.where(np.arange(4500) < 4300, 2, np.arange(4500) % 2)
    ids = [(short if length == 200 else long)[None].astype(np.int32) for length in lengths]
    inputs = make_inputs(1, *lengths, dtype=BF16) | {"query_segment_ids": ids[0], "key_value_segment_ids": ids[1]}
    with family.active():
        check(family, inputs)


@sweep
@pytest.mark.parametrize("dims", [(96, 96), (128, 128), (192, 128), (192, 192), (256, 256), (128, 192), (192, 64)])
def test_every_small_hopper_tile(dims, small_gpu):
    inputs = make_inputs(1, 270, heads=2, key_heads=1, dim=dims[0], value_dim=dims[1], dtype=np.float16)
    inputs |= {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0), "key_value_seq_lengths": np.array([203])}
    with SM90.active(seed=1):
        check(SM90, inputs | {"query_seq_lengths": np.array([261]), "reproducible": True})
