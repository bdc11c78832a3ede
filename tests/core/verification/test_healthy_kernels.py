"""Verification never vetoes a healthy kernel, nor fails to check one, whatever the call's options and sizes."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._backends.cuda import nvrtc
from jax_attn._backends.cuda.verdicts import Outcome
from jax_attn._tools.cli.calls import SparseCall
from support import derivatives, harness, pools
from support.checked_kernels import collecting_kernels, kernels_of, verdict_on
from support.harness import SM80, SM90, SPLIT_TF32, Backend, make_inputs, recipes
from support.random_cases import random_case
from support.random_programs import LEARNED, random_mask_with_keys, random_score_mod
from support.sparse import random_sparse_case
from support.stand_in_driver.simulated_launches import fused
from support.varlen import padded_case

pytestmark = [pytest.mark.skipif(nvrtc.unavailable() is not None, reason="needs NVRTC"), pytest.mark.slow]
both_families = pytest.mark.parametrize("family", [SM80, SM90], ids=str)


def seeds(quick, count):
    return pytest.mark.parametrize(
        "seed", [seed if seed in quick else pytest.param(seed, marks=pytest.mark.sweep) for seed in range(count)]
    )


def assert_all_pass(kernels, **simulation):
    """Each must pass with half of the tolerance to spare, even if ptxas fuses every multiply-add that it may."""
    assert kernels
    for kernel in {kernel.digest: kernel for kernel in kernels}.values():
        verdict = verdict_on(kernel, edit=fused, **simulation)
        print(verdict)
        assert verdict.outcome is Outcome.PASSED, f"{verdict}\n{kernel.problem.tuning_key}"
        error, allowed = map(float, re.search(r"error (\S+) in .*, (\S+) allowed", verdict.detail).groups())
        assert error <= allowed / 2, f"{verdict}\n{kernel.problem.tuning_key}"


@contextlib.contextmanager
def verifying_what_runs(family, **simulation):
    with collecting_kernels() as kernels, family.active():
        yield
    assert_all_pass(kernels, **simulation)


@both_families
@seeds({0, 2}, 48)
def test_random_options(family, seed):
    inputs, layout = random_case(seed, dtypes=family.dtypes)
    with verifying_what_runs(family, seed=seed):
        harness.run(inputs, layout=layout)


@both_families
@seeds({4}, 12)
def test_random_options_on_tensor_cores_that_truncate(family, seed):
    inputs, layout = random_case(seed, dtypes=family.dtypes)
    with verifying_what_runs(family, seed=seed, truncates_sums=True):
        harness.run(inputs, layout=layout)


@seeds({0}, 12)
def test_random_options_in_split_tf32(seed):
    inputs, layout = random_case(seed, dims=(8, 19, 64, 128), dtypes=SPLIT_TF32.dtypes)
    with collecting_kernels() as kernels, SPLIT_TF32.active():
        harness.run(inputs, layout=layout)
    assert_all_pass(kernels, seed=seed, truncates_sums=True)


@seeds({0}, 16)
def test_random_tangents(seed):
    inputs, layout = random_case(seed, dims=(8, 19, 64, 128))
    with collecting_kernels() as kernels, SM80.active():
        derivatives.run(inputs, derivatives.FIRST[:1], layout=layout)
    assert_all_pass([kernel for kernel in kernels if "tangent" in kernel.name])


@both_families
@seeds({0, 1}, 40)
def test_random_paged_calls(family, seed):
    pool, options = pools.random_call(seed, family.dtypes)
    with verifying_what_runs(family, seed=seed):
        pools.run((pool.ragged() if options.pop("ragged") else pool.padded()) | options)


@seeds({0}, 24)
def test_random_functions(seed):
    inputs = make_inputs(2, 140, 197, dim=16, dtype=(jnp.bfloat16, jnp.float16)[seed % 2], seed=seed)
    inputs["learned"] = np.random.default_rng(seed).standard_normal((2, LEARNED), np.float32)
    functions = {"score_mod": random_score_mod(seed, 2, 200), "mask_mod": random_mask_with_keys(seed, 2, 200)}
    with verifying_what_runs((SM80, SM90)[seed // 2 % 2]):
        harness.run(inputs | functions | {"query_offset": np.array([-7, 40]), "reproducible": seed % 2 == 0})


FUNCTIONS = {name: {"mask_mod": mask_mod} for name, mask_mod in recipes.masks(16).items()} | {
    "a step": {"score_mod": lambda score, *_: jnp.where(score > 1, score, -1e9)},
    "a root": {"score_mod": lambda score, *_: jnp.sqrt(score)},
    "a power": {"score_mod": lambda score, *_: jax.nn.relu(score) ** 2.0},
    "a rounding": {"score_mod": lambda score, *_: (0.3 * score).astype(jnp.bfloat16)},
    "a gap in time": {
        "score_mod": lambda score, b, h, q, k: score + jnp.log(jnp.arange(256.0)[q] + 300 - jnp.arange(256.0)[k])
    },
    "a table of both tokens": {"mask_mod": lambda b, h, q, k: jnp.tri(256, dtype=bool)[q, k]},
}


@pytest.mark.parametrize(
    "name",
    [
        name
        if name in ("a root", "a rounding", "a table of both tokens")
        else pytest.param(name, marks=pytest.mark.sweep)
        for name in FUNCTIONS
    ],
)
def test_recipes_and_functions_that_made_up_operands_could_upset(name):
    with verifying_what_runs(SM80):
        harness.run(make_inputs(4, 256, dim=16, dtype=jnp.float16) | FUNCTIONS[name])


def training(**options):
    return lambda *arrays: jax.vjp(functools.partial(jax_attn.dot_product_attention, **options), *arrays)[1](
        jnp.zeros((*arrays[0].shape[:-1], arrays[2].shape[-1]), arrays[0].dtype)
    )


@pytest.mark.parametrize(
    ("arch", "query", "key", "value_dim"),
    [
        ("sm_90", (8, 8192, 32, 128), (8, 8192, 8, 128), 128),
        ("sm_90", (1, 2048, 32, 64), (1, 2048, 1, 64), 64),
        ("sm_90", (8, 1, 32, 128), (8, 8192, 8, 128), 128),
        *(
            pytest.param(*case, marks=pytest.mark.sweep)
            for case in [
                ("sm_90", (1, 128, 2, 128), (1, 2**20, 2, 128), 128),
                ("sm_90", (64, 80, 32, 128), (64, 4096, 4, 128), 128),
                ("sm_90", (2, 4096, 8, 256), (2, 4096, 4, 256), 256),
                ("sm_90", (2, 4096, 8, 192), (2, 4096, 8, 192), 128),
                ("sm_90", (2, 3, 12, 96), (2, 5000, 4, 96), 96),
                ("sm_86", (2, 4096, 8, 512), (2, 4096, 1, 512), 512),
                ("sm_80", (1, 1, 1, 1), (1, 1, 1, 1), 1),
                ("sm_120", (3, 5, 4096, 6, 19), (1, 5, 77, 3, 19), 20),
            ]
        ),
    ],
    ids=str,
)
def test_the_kernels_of_large_calls_are_those_of_their_samples(arch, query, key, value_dim):
    """Whole and divided groups of heads, packed heads and split keys each select another cubin."""
    shapes = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in (query, key, (*key[:-1], value_dim))]
    with jax_attn.use_implementation(None, arch=arch):
        kernels = kernels_of(training(is_causal=True, causal_alignment="bottom_right"), *shapes)
    assert_all_pass(kernels)


@pytest.mark.sweep
@pytest.mark.parametrize("family", [Backend("cuda_sm80", arch="sm_90"), SM90], ids=str)
def test_wide_latent_pages(family):
    pool = pools.Pool([200, 45], [1, 2], dtype=jnp.bfloat16, heads=64, key_heads=1, dim=576, value_dim=512, latent=True)
    with verifying_what_runs(family):
        pools.run(pool.padded())


@pytest.mark.parametrize("queries", [[1, 1], pytest.param([150, 20], marks=pytest.mark.sweep)])
def test_packed_batch_invariant_kernels(queries):
    inputs, attend = padded_case(queries, [150, 90], dim=16, dtype=jnp.bfloat16)
    with verifying_what_runs(SM80):
        harness.check(SM80, inputs | {"is_causal": True, "batch_invariant": True}, function=attend)


@seeds({1}, 24)
def test_random_sparse_calls(seed):
    inputs, layout = random_sparse_case(seed, SM80.dtypes)
    with verifying_what_runs(Backend("cuda_sm80", arch=("sm_90", "sm_80")[seed % 2]), seed=seed):
        harness.run(inputs, layout=layout)


@pytest.mark.parametrize(
    "call",
    [
        SparseCall(batch=1, query_length=1, key_length=9000, key_heads=1, head_dim=64, latent=True, value_head_dim=32),
        *(
            pytest.param(call, marks=pytest.mark.sweep)
            for call in [
                SparseCall(heads=128, key_heads=1, head_dim=576, value_head_dim=512, latent=True, options=("causal",)),
                SparseCall(key_heads=1, dtype="float32", precision="highest", return_weights=True),
                SparseCall(heads=6, key_heads=2, head_dim=19, value_head_dim=12, latent=True, dtype="float16"),
                SparseCall(options=("shared-keys", "reproducible", "lengths", "segments", "traced-scale")),
            ]
        ),
    ],
    ids=str,
)
def test_the_kernels_of_large_sparse_calls(call):
    def both_passes():
        arguments = call.arguments()
        query = arguments.pop("query")
        output, pull_back = jax.vjp(lambda query: jax.tree.leaves(call.function(query, **arguments))[0], query)
        return pull_back(output)

    with jax_attn.use_implementation(None, arch="sm_90"), jax.default_matmul_precision(call.precision):
        kernels = kernels_of(both_passes)
    assert all("sm80" in kernel.name and "with_indices" in kernel.name for kernel in kernels)
    assert_all_pass(kernels)
