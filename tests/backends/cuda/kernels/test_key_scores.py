"""The scoring kernel of `top_keys`: how it compiles, which tiles it skips, and its verification."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._backends.cuda import nvrtc
from jax_attn._backends.cuda.plan import find_launches
from jax_attn._backends.cuda.verdicts import Outcome, Verdict
from jax_attn._core.fallback import Veto
from jax_attn._core.verification import first_use
from support import ranking
from support.checked_kernels import kernels_of, verdict_on
from support.harness import SM80, SPLIT_TF32
from support.layouts import BATCH_MAJOR, HEADS_FIRST, TIME_MAJOR
from support.ranking import ranking_inputs
from support.stand_in_driver.simulated_launches import fused

pytestmark = [pytest.mark.skipif(nvrtc.unavailable() is not None, reason="needs NVRTC"), pytest.mark.slow]
sweep = pytest.mark.sweep


def kernel_use(inputs, layout=BATCH_MAJOR):
    static, arrays = ranking.split(inputs, layout)
    (use,) = kernels_of(functools.partial(ranking.both_passes, static), arrays)
    return use


@pytest.mark.parametrize(
    ("arch", "dtype", "heads", "dim", "precision"),
    [
        ("sm_90", jnp.bfloat16, 64, 128, None),
        *(
            pytest.param(arch, *call, marks=sweep)
            for arch in ("sm_80", "sm_86", "sm_120")
            for call in (
                *((jnp.bfloat16, 16, 128, None), (np.float16, 70, 256, None), (np.float32, 4, 64, None)),
                *((np.float32, 20, 256, None), (np.float32, 32, 128, "highest")),
            )
        ),
    ],
    ids=str,
)
def test_it_does_not_spill(arch, dtype, heads, dim, precision):
    with jax_attn.use_implementation(None, arch=arch), jax.default_matmul_precision(precision):
        use = kernel_use(ranking_inputs(heads=heads, dim=dim, dtype=dtype))
    (launch,) = find_launches(jax.make_jaxpr(functools.partial(use.run, use.problem))(use.inputs))
    assert (launch.kernel.spill_bytes, launch.kernel.stack_bytes, launch.kernel.advisories) == (0, 0, ())
    assert launch.shared_bytes <= (99 if arch in ("sm_86", "sm_120") else 163) * 1024


def test_hidden_tiles_cost_no_products():
    def products(**masks):
        with SM80.active() as launches:
            ranking.check(ranking_inputs(1, 256, 256, dtype=jnp.bfloat16, count=2, **masks))
        return sum(n for _, report in launches for name, n in report.instructions.items() if name.startswith("mma"))

    assert products(is_causal=True) == products() * 3 / 4 > 0


def test_an_infinite_product_is_not_lost_in_the_padding_of_a_group():
    inputs = {"query": np.ones((1, 2, 3, 16), jnp.bfloat16), "key": np.ones((1, 5, 1, 16), jnp.bfloat16)}
    inputs["key"][0, 3, 0, 0] = np.inf
    with SM80.active():
        ranking.check(inputs | {"count": 2, "relu": True})


@pytest.mark.parametrize(
    ("family", "inputs", "layout"),
    [
        (SM80, ranking_inputs(dtype=jnp.bfloat16), BATCH_MAJOR),
        pytest.param(SM80, ranking_inputs(heads=20, dim=250), TIME_MAJOR, marks=sweep),
        pytest.param(SPLIT_TF32, (x := ranking_inputs()) | {"key": x["key"][:1]}, HEADS_FIRST, marks=sweep),
    ],
    ids=["bfloat16", "wide float32", "split TF32 and shared keys"],
)
def test_verification_passes_it_and_vetoes_a_wrong_one(family, inputs, layout):
    with family.active():
        use = kernel_use(inputs, layout)
    assert verdict_on(use, edit=fused).outcome is Outcome.PASSED
    assert verdict_on(use, edit=lambda ptx: ptx.replace("max.NaN.f32", "max.f32")).outcome is Outcome.WRONG


def test_after_a_veto_blockwise_serves_unless_the_kernel_was_named():
    def veto(use):
        raise Veto(Verdict(use.name, Outcome.WRONG, "gave wrong results"), "Please report this.")

    inputs = ranking_inputs(dtype=jnp.bfloat16, count=3)
    with SM80.active() as launches, mock.patch.object(first_use, "gate_for", lambda *_: veto):
        with pytest.raises(RuntimeError, match="will not run a kernel: jax_attn_sm80_key_scores"):
            ranking.check(inputs)
        with jax_attn.use_implementation(None), pytest.warns(UserWarning, match="falls back to `blockwise`"):
            ranking.check(inputs)
    assert not launches


def test_what_it_cannot_serve_is_said():
    inputs = ranking_inputs(1, 3, 5, dim=264, count=2)
    with SM80.active():
        with pytest.raises(NotImplementedError, match="cuda_sm80: head dims go up to 256, and this is 264"):
            ranking.check(inputs)
        with pytest.raises(NotImplementedError, match="cuda_sm90: it has no kernel for `top_keys`"):
            ranking.check(inputs | {"implementation": "cuda_sm90"})
        with pytest.warns(UserWarning, match="only the CPU has a kernel for its derivatives"):
            ranking.check(ranking.with_cotangent(ranking_inputs(1, 3, 5, count=2, relu=False)))
