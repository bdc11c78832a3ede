"""Which implementation runs, and what users are told of it."""

import dataclasses
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._problem import Target
from jax_attn._tools.cli.calls import SampleCall
from jax_attn._tools.cli.kernels import problem_of
from support import reference
from support.harness import make_inputs, run

pytestmark = pytest.mark.interface

attend = jax_attn.dot_product_attention


def abstract(length=1024, dim=128, dtype=jnp.bfloat16, queries=None):
    query = jax.ShapeDtypeStruct((2, queries or length, 4, dim), dtype)
    return query, *[jax.ShapeDtypeStruct((2, length, 4, dim), dtype)] * 2


def lowered(function, arrays, platform="cpu"):
    return jax.jit(function).trace(*arrays).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("arch", "arrays", "chosen", "passed_over", "reason"),
    [
        ("sm_90", abstract(), "cuda_sm90", "cuda_sm80", "cuda_sm90 is preferred"),
        ("sm_90", abstract(dtype=jnp.float32), "cuda_sm80", "cuda_sm90", "only bfloat16 and float16"),
        ("sm_90", abstract(queries=1), "cuda_sm80", "cuda_sm90", "packs heads"),
        ("sm_86", abstract(), "cuda_sm80", "cuda_sm90", "only on Hopper"),
        ("sm_120", abstract(), "cuda_sm80", "cpu", "needs a CPU device"),
        ("sm_75", abstract(), "blockwise", "cuda_sm80", "need Ampere"),
        ("sm_990", abstract(), "blockwise", "cuda_sm80", "does not know sm_990.*pip install"),
        ("sm_90", abstract(dim=264), "cuda_sm80", "cuda_sm90", "head dims go up to 256"),
        ("sm_90", abstract(dim=584), "blockwise", "cuda_sm80", "head dims go up to 576"),
        ("sm_80", abstract(length=2**30), "blockwise", "cuda_sm80", r"below 2\*\*30"),
    ],
)
def test_explain_for_an_absent_gpu(arch, arrays, chosen, passed_over, reason):
    answer = jax_attn.explain(*arrays, is_causal=True, arch=arch)
    assert answer.implementation == chosen
    assert re.search(reason, answer.passed_over[passed_over])
    assert str(answer).startswith(f"{chosen} would run on cuda ({arch})")
    assert chosen == "blockwise" or "bytes of shared memory" in str(answer)


@pytest.mark.parametrize("implementation", [None, "cuda", "cuda_sm80", "cuda_sm90"])
def test_what_is_explained_is_what_is_compiled(implementation):
    with jax_attn.use_implementation(implementation, arch="sm_90"):
        chosen = jax_attn.explain(*abstract()).implementation
        program = lowered(attend, abstract(), "cuda")
    assert chosen == ("cuda_sm80" if implementation == "cuda_sm80" else "cuda_sm90")
    assert f"jax_attn_{chosen.removeprefix('cuda_')}_forward_bfloat16_d128" in program


def test_a_named_implementation_that_cannot_serve_raises():
    with pytest.raises(NotImplementedError, match=r"(?s)`implementation='cuda'` cannot serve.*needs a CUDA device"):
        lowered(lambda *arrays: attend(*arrays, implementation="cuda"), abstract())
    assert jax_attn.explain(*abstract(), implementation="cuda_sm90", arch="sm_80").implementation is None


def test_a_fallback_warns_once_with_the_reason():
    with jax_attn.use_implementation(None, arch="sm_75"):
        with pytest.warns(UserWarning, match=r"(?s)falls back to `blockwise`.*need Ampere"):
            assert "custom_call" not in lowered(attend, abstract(), "cuda")
        with warnings.catch_warnings(action="error"):
            lowered(attend, abstract(length=512), "cuda")


def test_other_platforms_fall_back():
    with pytest.warns(UserWarning, match="not for tpu"):
        assert "dot_general" in lowered(attend, abstract(), "tpu")


@pytest.mark.parametrize(
    ("precision", "is_split"),
    [
        *((each, True) for each in ("highest", "float32", "F32_F32_F32", "TF32_TF32_F32_X3", "BF16_BF16_F32_X3")),
        *((each, False) for each in (None, "high", "tensorfloat32", "TF32_TF32_F32", "BF16_BF16_BF16")),
    ],
)
def test_a_precision_above_tf32_splits_the_products_of_float32_alone(precision, is_split):
    with jax.default_matmul_precision(precision):
        wide, narrow = (jax_attn.explain(*abstract(dtype=each), arch="sm_80") for each in (jnp.float32, jnp.bfloat16))
    assert wide.implementation == narrow.implementation == "cuda_sm80"
    assert ("split TF32" in str(wide), "TF32" in str(narrow)) == (is_split, False)


def test_only_split_tf32_has_a_tuning_key_of_its_own():
    def keys(dtype, target):
        calls = (problem_of(SampleCall(dtype=dtype, precision=each), "sm_80") for each in (None, "highest"))
        return {dataclasses.replace(call, target=target).tuning_key for call in calls}

    (on_cpu,) = keys("float32", Target("cpu"))
    assert keys("float32", Target("cuda", 80)) == {on_cpu, f"{on_cpu}, split-tf32"}
    assert len(keys("bfloat16", Target("cuda", 80))) == 1


def test_float64_products_are_declined_on_cuda():
    with jax.default_matmul_precision("F64_F64_F64"):
        assert "float64" in jax_attn.explain(*abstract(dtype=jnp.float32), arch="sm_80").passed_over["cuda_sm80"]


def test_cuda_without_a_gpu_or_an_arch_says_what_to_do():
    if jax.default_backend() == "gpu":
        pytest.skip("there is a GPU to ask")
    with pytest.raises(RuntimeError, match=r"use_implementation\(None, arch="):
        lowered(attend, abstract(), "cuda")


def test_use_implementation_reaches_a_cached_function_and_yields_to_the_argument():
    cached = jax.jit(attend)

    def is_fused(function):
        return "jax_attn_cpu" in function.trace(*abstract()).lower(lowering_platforms=("cpu",)).as_text()

    assert is_fused(cached)
    with jax_attn.use_implementation("xla"):
        assert not is_fused(cached)
        assert is_fused(jax.jit(lambda *arrays: attend(*arrays, implementation="cpu")))
        with jax_attn.use_implementation(None):
            assert is_fused(cached)
    assert is_fused(cached)


@pytest.mark.parametrize(("name", "arch", "message"), [("fast", None, "`name` must be"), (None, "90", "`arch` must")])
def test_use_implementation_checks_its_arguments(name, arch, message):
    with pytest.raises(ValueError, match=message):
        jax_attn.use_implementation(name, arch=arch)


@pytest.mark.filterwarnings("ignore:jax_attn falls back")
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_float64_is_computed_in_float64(implementation):
    """Without a name, this is `blockwise`."""
    rng = np.random.default_rng(1)
    inputs = make_inputs(2, 9, 11, 4, 2, 8, dtype=np.float64) | {
        "bias": rng.standard_normal((4, 9, 11)),
        "sinks": rng.standard_normal(4),
        "scale": np.array(-0.3),
        "logits_soft_cap": 3.0,
        "is_causal": True,
        "query_seq_lengths": np.array([9, 4]),
        "d_log_sum_exp": rng.standard_normal((2, 9, 4)),
    }
    with jax.enable_x64(True):
        got = run(inputs | {"implementation": implementation})
    expected = reference.attention(**inputs).values
    for name, actual in got.items():
        np.testing.assert_allclose(actual, expected[name], atol=1e-13, strict=True, err_msg=name)
