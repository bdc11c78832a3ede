"""What ptxas says of the kernels: no spills, no serialised wgmma, and shared memory within each GPU's limit."""

import itertools

import jax
import jax.numpy as jnp
import pytest

from jax_attn._backends.cuda import nvrtc
from jax_attn._backends.cuda.sm80 import Sm80
from jax_attn._backends.cuda.sm90 import Sm90
from jax_attn._problem.config import Config
from jax_attn._problem.layout import Layout
from jax_attn._problem.operands import INPUTS
from jax_attn._problem.problem import Problem, Target
from jax_attn._problem.scores import Scale, SoftCap
from jax_attn._tools.cli.calls import OPTIONS, SampleCall
from jax_attn._tools.cli.kernels import launches_of
from support.harness import recipes

pytestmark = pytest.mark.skipif(nvrtc.unavailable() is not None, reason="needs NVRTC")

# From the CUDA programming guide's table of compute capabilities.
SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_90a": 227, "sm_100": 227, "sm_120": 99}
DIMS = [(64, 64), (128, 128), (192, 128), (256, 256)]


def cases(quick, *every):
    return [case if case in quick else pytest.param(*case, marks=pytest.mark.sweep) for case in every]


def assert_clean(call, arch):
    launches = launches_of(call, arch)
    assert len(launches) == 2 + any([{"bias", "relative-bias", "alibi"} & set(call.options), call.score_mod])
    for launch in launches:
        kernel = launch.kernel
        assert (kernel.spill_bytes, kernel.stack_bytes, kernel.advisories) == (0, 0, ()), kernel.name
        assert launch.shared_bytes <= SHARED_KIB[arch] * 1024, kernel.name


@pytest.mark.parametrize(
    ("arch", "dims", "causal"),
    cases(
        [("sm_86", (192, 128), True), ("sm_90a", (128, 128), True), ("sm_90a", (192, 128), False)],
        *((arch, dims, causal) for arch in SHARED_KIB for dims in DIMS for causal in (False, True)),
        *((arch, (512, 512), True) for arch in ("sm_80", "sm_86", "sm_90")),
        *(("sm_90a", dims, causal) for dims in [(96, 96), (192, 192)] for causal in (False, True)),
    ),
    ids=str,
)
def test_head_dims(arch, dims, causal):
    assert_clean(SampleCall(head_dim=dims[0], value_head_dim=dims[1], options=("causal",) * causal), arch)


@pytest.mark.sweep
@pytest.mark.parametrize("option", [name for name in OPTIONS if name != "causal"])
@pytest.mark.parametrize(("arch", "dim"), [*itertools.product(["sm_80", "sm_90a"], [64, 128]), ("sm_90a", 256)])
def test_each_option(arch, dim, option):
    assert_clean(SampleCall(head_dim=dim, options=(option,)), arch.rstrip("a") if option == "batch-invariant" else arch)


@pytest.mark.parametrize(
    ("arch", "dim", "option"),
    cases(
        [("sm_90a", 128, "causal")],
        *itertools.product(["sm_80", "sm_86", "sm_90a"], [64, 128, 256], ["causal"]),
        *itertools.product(["sm_80"], [128], ["bias", "dropout", "soft-cap", "segments", "relative-bias"]),
    ),
)
def test_the_tangent_kernel(arch, dim, option):
    _, tangent = launches_of(SampleCall(head_dim=dim, options=(option,)), arch, forward_mode=True)
    kernel = tangent.kernel
    assert "tangent" in kernel.name and (kernel.spill_bytes, kernel.stack_bytes) == (0, 0)
    assert tangent.shared_bytes <= SHARED_KIB[arch] * 1024


RECIPES = {name: {"mask_mod": mask_mod} for name, mask_mod in recipes.masks(64).items()} | {
    "t5_bias": {"score_mod": recipes.t5_bias(jnp.zeros((32, 16)))},
    "pair_bias": {"score_mod": recipes.pair_bias(jnp.zeros((16, 8, 8)), jnp.zeros((4, 4096), int))},
}


@pytest.mark.parametrize(
    ("arch", "dim", "name"),
    cases([("sm_90a", 128, "t5_bias")], *itertools.product(["sm_80", "sm_90a"], [64, 128], RECIPES)),
)
def test_the_recipes(arch, dim, name):
    assert_clean(SampleCall(head_dim=dim, **RECIPES[name]), arch)


def test_a_functions_numbers_and_arrays_do_not_change_its_kernels():
    def kernels(factor, entries, length):
        def score_mod(score, batch, head, query, key):
            return factor * score + jnp.ones((entries, entries))[query // entries, key % entries]

        return [
            launch.kernel
            for launch in launches_of(SampleCall(head_dim=16, query_length=length, score_mod=score_mod), "sm_80")
        ]

    assert kernels(0.5, 7, 4096) == kernels(3.0, 20, 3001)


@pytest.mark.sweep
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("arch", ["sm_80", "sm_86"])
def test_float32(arch, dim):
    assert_clean(SampleCall(head_dim=dim, dtype="float32", options=("causal",)), arch)


@pytest.mark.sweep
@pytest.mark.parametrize("dim", [32, 64, 128, 256])
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_90"])
def test_split_tf32(arch, dim):
    assert_clean(SampleCall(head_dim=dim, dtype="float32", precision="highest", options=("causal",)), arch)


@pytest.mark.sweep
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("queries", [1, 16])
def test_decoding_with_masks_that_are_arrays(queries, dim):
    options = ("window", "positions", "segments", "mask")
    call = SampleCall(head_dim=dim, query_length=queries, key_length=8192, key_heads=4, options=options)
    assert launches_of(call, "sm_90")[0].kernel.spill_bytes == 0


def test_merging_the_splits_of_a_differentiated_call_takes_no_local_memory():
    kernel = launches_of(SampleCall(head_dim=128, query_length=1, key_length=8192, batch=1), "sm_90")[0].kernel
    assert "remainder" in kernel.name and (kernel.spill_bytes, kernel.stack_bytes) == (0, 0)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_the_layout_and_the_sizes_do_not_change_a_kernel(arch):
    def kernels(**changes):
        return [launch.kernel for launch in launches_of(SampleCall(**{"options": ("causal",)} | changes), arch)]

    for layout in Layout:
        assert kernels() == kernels(options=("causal",), layout=layout, batch=7, query_length=3001, heads=12)


@pytest.mark.parametrize("capability", [80, 86, 90])
@pytest.mark.slow
def test_every_pair_of_head_dims_has_tiles_that_fit(capability):
    numbers = [("bfloat16", None), ("float32", None), ("float32", "highest")]
    kinds = itertools.product(numbers, (1, 4096), (None, 30.0))
    for ((dtype, precision), queries, cap), dims in itertools.product(
        kinds, itertools.product(range(16, 257, 16), repeat=2)
    ):
        shapes = [(2, queries, 8, dims[0]), (2, 4096, 2, dims[0]), (2, 4096, 2, dims[1])]
        types = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in zip(INPUTS, shapes, strict=True)}
        types |= {name.tangent(): x for name, x in types.items()}
        config = Config((Scale(), *[SoftCap(cap)] * bool(cap)), precision=precision)
        problem = Problem(config, Target("cuda", capability), types)
        for family in [Sm80()] + [Sm90()] * (capability == 90 and dtype != "float32"):
            kernels = (
                family.forward_kernel,
                family.backward_kernel,
                family.tangent_kernel,
                family.bias_gradient_kernel,
                family.function_gradient_kernel,
            )
            needed = max(kernel.tiles_for(problem).shared_bytes for kernel in kernels)
            assert needed <= SHARED_KIB[f"sm_{capability}"] * 1024, problem
