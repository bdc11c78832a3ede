"""Proxies for the CUDA kernels' speed that need no GPU: their tiles, and counts from SASS and the simulator."""

import functools

import jax.numpy as jnp
import pytest

from jax_attn._backends.cuda import nvrtc
from jax_attn._backends.cuda.sm80 import Sm80
from jax_attn._backends.cuda.sm90 import Sm90
from jax_attn._tools.cli.calls import SampleCall
from jax_attn._tools.cli.kernels import launches_of, problem_of
from support.cuda import sass
from support.cuda.paged_calls import LATENT, paged_launch
from support.cuda.steps import Step, count
from support.harness import SM80, SM90, make_inputs, run

pytestmark = pytest.mark.skipif(
    nvrtc.unavailable() is not None or sass.nvdisasm() is None, reason="needs NVRTC and nvdisasm"
)
sweep = pytest.mark.sweep


def causal(dim, *options, **sizes):
    return SampleCall(head_dim=dim, options=("causal", *options), **sizes)


def tiles_of(call, family=Sm90):
    problem = problem_of(call, "sm_90a")
    return family.forward_kernel.tiles_for(problem), family.backward_kernel.tiles_for(problem)


def sizes_of(call):
    return [(tiles.queries, tiles.keys) for tiles in tiles_of(call)]


@functools.cache
def steps_of(call, arch="sm_90a"):
    """One main-loop iteration each of the forward and the backward kernel, which must not spill."""
    kernels = [launch.kernel for launch in launches_of(call, arch)[:2]]
    assert [(kernel.spill_bytes, kernel.advisories) for kernel in kernels] == [(0, ())] * 2
    return [Step.from_kernel(kernel) for kernel in kernels]


@pytest.mark.parametrize("option", ["soft-cap", "segments", "mask", "alibi", "dropout", "bias"])
@pytest.mark.parametrize("dim", [128, 256])
def test_an_option_keeps_the_plain_forward_tile(dim, option):
    assert sizes_of(causal(dim, option))[0] == sizes_of(causal(dim))[0]


def test_the_tiles_of_plain_calls():
    assert sizes_of(SampleCall(head_dim=128))[0] == (128, 176)
    assert sizes_of(SampleCall(head_dim=128, query_length=1024 + 128))[0] == (128, 128), "176 would pad by 7%"
    assert sizes_of(SampleCall(head_dim=128, options=("segments",)))[0] == (128, 128)
    assert [sizes_of(causal(dim))[1] for dim in (128, 192, 256)] == [(64, 128), (64, 96), (64, 80)]
    assert sizes_of(causal(128, "soft-cap"))[1] == (64, 128)


@pytest.mark.parametrize("family", [Sm80, Sm90])
@pytest.mark.parametrize(("queries", "packed"), [(80, 8), (160, 4), (320, 2), (4096, 1), (4000, 1)])
def test_heads_are_packed_where_that_fills_the_tiles(family, queries, packed):
    tiles, _ = tiles_of(causal(128, heads=32, key_heads=4, query_length=queries, key_length=4096), family)
    assert (tiles.queries, tiles.packed_heads) == (128, packed)


@pytest.mark.slow
def test_instructions_in_a_plain_step():
    """FlashAttention-3's forward and backward iterations take 469 and 487. Staging dQ takes 8 stores, and no select."""
    forward, backward = steps_of(causal(128))
    assert len(forward.full) <= 515 and len(backward.full) <= 455
    assert (count(backward.full, "STS"), count(backward.full, "SEL", "FSEL")) == (8, 0)


def clean_paged_kernel(**call):
    """The wgmma kernel of a paged call. It must neither spill, nor serialise wgmma, nor touch its registers early."""
    kernel = paged_launch("sm_90", implementation="cuda_sm90", **call).kernel
    assert (kernel.spill_bytes, kernel.stack_bytes, kernel.advisories) == (0, 0, ())
    assert [str(hazard) for hazard in sass.hazards(sass.disassemble(kernel.cubin))] == []
    return kernel


CACHES = {
    "pages of 16": {},
    "stacked pages of 256": {"page_size": 256, "layers": 3},
    "pages of 1": {"page_size": 1},
    "int8": {"stored": jnp.int8},
    "float8": {"stored": jnp.float8_e4m3fn},
    "a group of 7": {"heads": 28, "key_heads": 4},
}


@pytest.mark.parametrize(
    ("dim", "cache"),
    [
        pytest.param(dim, cache, marks=pytest.mark.slow if (dim, cache) == (128, "pages of 16") else sweep)
        for dim in (64, 128, 256)
        for cache in CACHES
    ],
)
def test_a_step_of_paged_prefill_is_the_dense_kernels(dim, cache):
    paged = Step.from_kernel(clean_paged_kernel(rows=4096, dim=dim, **CACHES[cache]))
    dense, _ = steps_of(causal(dim, "no-precise-gradients"))
    assert count(paged.full, "HGMMA", "MUFU") == count(dense.full, "HGMMA", "MUFU")
    assert len(paged.full) <= 1.1 * len(dense.full) and count(paged.full, "LDG", "HMMA") == 0


@pytest.mark.parametrize(
    "stored", [pytest.param(jnp.bfloat16, marks=pytest.mark.slow), pytest.param(jnp.float8_e4m3fn, marks=sweep)]
)
def test_a_step_of_latent_decoding_computes_each_score_once(stored):
    """One warpgroup computes 64 x 64 scores over 576 features, and each computes half of P V.

    The nearest dense step is that of D=256, whose two warpgroups hold as much of the output.
    """
    kernel = clean_paged_kernel(heads=128, stored=stored, **LATENT)
    left, right = Step.from_kernel(kernel, least_products=5), Step.from_kernel(kernel)
    assert [count(step.full, "HGMMA") for step in (left, right)] == [576 // 16 + 64 // 16, 64 // 16]
    dense, _ = steps_of(causal(256, "no-precise-gradients"))
    assert count(right.full, "MUFU") == 0 and len(left.full) + len(right.full) <= 2 * len(dense.full)


@pytest.mark.parametrize(
    ("arch", "dim", "most"),
    [
        pytest.param("sm_90a", 128, 1.03, marks=pytest.mark.slow),
        *(pytest.param(*case, marks=sweep) for case in [("sm_90a", 64, 1.05), ("sm_90a", 256, 1.03)]),
        *(pytest.param("sm_80", dim, 1.03, marks=sweep) for dim in (64, 128)),
    ],
)
def test_precise_gradients_keep_the_tiles_and_cost_few_instructions(arch, dim, most):
    precise, rounded = causal(dim), causal(dim, "no-precise-gradients")
    (forward, backward), (rounded_forward, rounded_backward) = steps_of(precise, arch), steps_of(rounded, arch)
    assert len(forward.full) <= most * len(rounded_forward.full) and len(backward.full) == len(rounded_backward.full)
    assert count(forward.full, "MUFU", "HGMMA") == count(rounded_forward.full, "MUFU", "HGMMA")
    assert launches_of(precise, arch)[0].shared_bytes == launches_of(rounded, arch)[0].shared_bytes


@sweep
@pytest.mark.parametrize("dim", [192, 256])
def test_the_wide_backward_kernel_leaves_its_accumulators_in_place(dim):
    _, backward = steps_of(causal(dim))
    assert sum("MOV" in each.opcode for each in backward.full if each.family != "UMOV") < 20


@pytest.mark.parametrize(
    "option", [pytest.param("segments", marks=pytest.mark.slow), pytest.param("dropout", marks=sweep)]
)
def test_each_tokens_word_is_loaded_once(option):
    """A thread holds 2 queries and 32 keys forward, and 16 and 2 backward. Classifying tiles takes two more loads."""
    assert [count(step.loop, "LDG") - 2 * (option == "segments") for step in steps_of(causal(128, option))] == [34, 18]


@sweep
@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("option", ["segments", "mask"])
def test_a_mask_costs_a_full_tile_next_to_nothing(dim, option):
    for masked, plain in zip(steps_of(causal(dim, option)), steps_of(causal(dim)), strict=True):
        assert count(masked.full, "LDG") == 0 and len(masked.full) <= 1.06 * len(plain.full)


@sweep
def test_a_dense_mask_takes_a_word_or_two_for_each_row():
    assert [count(step.loop, "LDG") - 1 for step in steps_of(causal(128, "mask"))] == [2, 4]


@sweep
@pytest.mark.parametrize("dim", [128, 256])
def test_a_bias_is_loaded_in_pairs_before_the_wait_for_the_scores(dim):
    for step, tiles in zip(steps_of(causal(dim, "bias")), tiles_of(causal(dim, "bias")), strict=True):
        assert count(step.full, "LDG") == tiles.queries * tiles.keys // 256 // 2
        waits = [at for at, each in enumerate(step.full) if "DEPBAR" in each.opcode]
        assert count(step.full[waits[0] : waits[-1]], "LDG") == 0


@sweep
@pytest.mark.parametrize("dim", [64, 128])
def test_tf32_rounding_on_an_a100(dim):
    """Rounding each operand as it is read would take over six instructions for each product."""
    for step in steps_of(causal(dim, dtype="float32"), "sm_80"):
        assert len(step.full) <= 5 * count(step.full, "HMMA")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "dim"), [(SM80, 64), (SM90, 256)], ids=str)
def test_additions_to_the_querys_gradient_fill_their_sectors(family, dim):
    with family.active() as launches:
        run(make_inputs(1, 600, heads=1, dim=dim, dtype=jnp.bfloat16) | {"is_causal": True})
    report = launches[-1][1]
    assert report.added_bytes == 32 * report.added_sectors > 0
