"""`tune` with the simulator in place of a GPU, and a stand-in for cuDNN. The times mean nothing."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as jaxs_cudnn
from jax.extend.mlir.passmanager import PassManager

import jax_attn
import simulated_gpu
from gpu.programs import backward
from harness import Backend, assert_matches_reference, check, make_inputs
from jax_attn.__main__ import _main as main
from jax_attn._backends.cuda import nvrtc
from jax_attn._backends.cuda.family import Family
from jax_attn._core import choice, tuned, tuning_file
from jax_attn._problem.tuning import DIRECTIONS, Candidate, Winner
from jax_attn._tools.cli.calls import SampleCall
from jax_attn._tools.cli.kernels import problem_of
from jax_attn._tools.tuner.tune import calls_in
from sharding.meshes import AUTO, EXPLICIT, make_mesh

pytestmark = pytest.mark.skipif(nvrtc.unavailable() is not None, reason="needs NVRTC")
sweep = pytest.mark.sweep

X = jax.ShapeDtypeStruct((1, 200, 1, 64), jnp.bfloat16)
attend = functools.partial(jax_attn.dot_product_attention, is_causal=True)
ON_CUDA = Backend("cuda")  # For `check`'s rule of accuracy.


def training(function=attend):
    return jax.grad(lambda *arrays: function(*arrays).sum().astype(jnp.float32), (0, 1, 2))


def on(arch):
    return jax_attn.use_implementation(None, arch=arch)


def lowered(function, *arrays):
    return jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def few_candidates(monkeypatch):
    """The first of each family's."""
    candidates = Family.candidates
    monkeypatch.setattr(Family, "candidates", lambda *given: candidates(*given)[:1])


@pytest.fixture
def cudnn(monkeypatch):
    """Plain JAX that keeps what cuDNN's rule keeps. Like cuDNN, it trusts its statistics, and lets NaN through."""
    passes = []

    def stand_in(query, key, value, bias, mask, *, implementation, scale, is_causal, **options):
        assert implementation == "cudnn" and bias is mask is None

        def weights(query, key, log_sum_exp=None):
            key = key.repeat(query.shape[2] // key.shape[2], 2)
            scores = scale * jnp.einsum("btnd,bsnd->bnts", query, key, preferred_element_type=jnp.float32)
            i, j = (jax.lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (2, 3))
            visible = (j <= i) | (not is_causal)
            if (lengths := options["key_value_seq_lengths"]) is not None:
                visible &= j < lengths[:, None, None, None]
            scores = jnp.where(visible, scores, -jnp.inf)
            log_sum_exp = jax.nn.logsumexp(scores, -1) if log_sum_exp is None else log_sum_exp
            return jnp.exp(scores - log_sum_exp[..., None]), log_sum_exp

        def mix(weights, value):
            return jnp.einsum(
                "bnts,bsnd->btnd", weights, value.astype(jnp.float32).repeat(query.shape[2] // key.shape[2], 2)
            )

        def forward(query, key, value):
            found, log_sum_exp = weights(query, key)
            output = mix(found, value).astype(query.dtype)
            return output, (query, key, value, log_sum_exp, output)

        def backward(kept, d_output):
            *inputs, log_sum_exp, output = kept
            passes.append("backward")
            delta = (d_output.astype(jnp.float32) * output.astype(jnp.float32)).sum(-1).swapaxes(1, 2)

            def unnormalised(query, key, value):
                found = weights(query, key, log_sum_exp)[0]
                return mix(found, value), found.sum(-1)

            return jax.vjp(unnormalised, *inputs)[1]((d_output.astype(jnp.float32), -delta))

        function = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
        function.defvjp(forward, backward)
        return function(query, key, value)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    return passes


def won_by_cudnn(function, *arrays, directions=DIRECTIONS):
    call = calls_in(function, *arrays)[0].call
    tuning_file.store(Winner(call.target.kind, call.label, each, Candidate("cudnn")) for each in directions)


def test_the_candidates_of_a_hopper_call(cudnn):
    def of(direction, **sizes):
        candidates, refused = tuned.candidates(problem_of(SampleCall(**sizes), "sm_90a"), direction)
        return [(name, dict(settings)) for name, settings in candidates], refused

    for direction in DIRECTIONS:
        found, _ = of(direction, options=("causal",))
        assert list(dict.fromkeys(name for name, _ in found)) == ["cuda_sm90", "cuda_sm80", "cudnn"]
        assert len({(each["queries"], each["keys"]) for name, each in found if name == "cuda_sm90"}) >= 4
    decoding, _ = of("forward", batch=1, query_length=1, key_length=8192, key_heads=4)
    assert decoding[0][0] == "cuda_sm80" and len({each.get("splits") for _, each in decoding}) >= 4
    assert {each.get("heads_per_block") for _, each in of("backward", key_heads=4)[0]} >= {1, 2, 4}
    assert "`logits_soft_cap`" in of("forward", options=("soft-cap",))[1]["cudnn"]
    assert "does not promise zeros" in of("forward", options=("mask",))[1]["cudnn"]


@pytest.mark.slow
def test_each_pass_gets_its_own_winner_and_a_wrong_kernel_never_wins(fastest, few_candidates, capsys):
    def spoil_hoppers_backward(ptx):
        return ptx.replace("ex2.approx.ftz", "abs") if "sm90_backward" in ptx else ptx

    fastest(lambda attempt: attempt.candidate.implementation == "cuda_sm90")
    with on("sm_90"), simulated_gpu.simulate(edit=spoil_hoppers_backward):
        jax_attn.tune(training(), X, X, X)
    printed = capsys.readouterr().out
    assert re.search(r"backward cuda_sm90 .*: WRONG", printed) and "forward cudnn: not tried" in printed

    with on("sm_90"), simulated_gpu.simulate() as launches:
        check(ON_CUDA, make_inputs(1, 200, heads=1, dtype=jnp.bfloat16) | {"is_causal": True})
        assert "forward on cuda_sm90, backward on cuda_sm80" in str(jax_attn.explain(X, X, X, is_causal=True))
    assert [name.split("_")[2:4] for name, _ in launches] == [["sm90", "forward"], ["sm80", "backward"]]


@sweep
@pytest.mark.parametrize(
    "flags",
    [
        "--head-dim=64 --query-length=450 --causal --key-heads=1",
        "--head-dim=128 --query-length=300 --key-length=700 --dropout --mask",
        "--head-dim=192 --value-head-dim=128 --query-length=300 --soft-cap --bias",
        "--head-dim=256 --query-length=300 --causal --segments --reproducible",
        "--head-dim=64 --query-length=2 --key-length=2300 --key-heads=1 --lengths --sinks --forward-only",
    ],
)
def test_every_candidate_builds_and_is_right(capsys, flags):
    with on("sm_90"), simulated_gpu.simulate(seed=3):
        assert main(["tune", "--batch=1", "--heads=2", *flags.split()]) == 0
    printed = capsys.readouterr().out
    assert not re.search("WRONG|FAILED", printed) and printed.count("| cuda_sm") >= 10, printed


@sweep
def test_the_table_of_defaults(file, fastest, capsys):
    fastest(lambda attempt: dict(attempt.candidate.settings)["stages"] == 3)
    with on("sm_90"), simulated_gpu.simulate():
        assert (
            main(["tune", "--defaults", "64/64", "--batch=1", "--heads=1", "--head-dim=64", "--query-length=256"]) == 0
        )
    printed = capsys.readouterr().out
    assert re.search(r"\(64, 64\): Choices\((Forward\(192, 128, \w+, \w+, 3\), ){2}Backward", printed)
    assert "(256, 256): Choices(Forward(128, 80, False, True, 2)" in printed and not file.exists()


@pytest.mark.slow
@pytest.mark.parametrize("directions", [DIRECTIONS, ["forward"], ["backward"]], ids="+".join)
def test_cudnns_passes_give_our_results_alone_or_beside_ours(cudnn, directions):
    """With NaN beyond the lengths, and an example that has no keys."""
    lengths = {"query_seq_lengths": np.array([70, 41, 70]), "key_value_seq_lengths": np.array([33, 70, 0])}
    inputs = make_inputs(3, 70, heads=2, key_heads=1, dtype=jnp.bfloat16) | lengths
    with on("sm_80"), simulated_gpu.simulate() as launches:
        arrays = (inputs[name] for name in ("query", "key", "value"))
        won_by_cudnn(functools.partial(attend, **lengths), *arrays, directions=directions)
        check(ON_CUDA, inputs | {"is_causal": True})
    assert [name.split("_")[3] for name, _ in launches] == [each for each in DIRECTIONS if each not in directions]


@pytest.mark.slow
def test_a_gradient_of_the_log_sum_exp_stays_with_our_kernel(cudnn):
    inputs = make_inputs(1, 200, heads=1, dtype=jnp.bfloat16) | {"d_log_sum_exp": np.ones((1, 200, 1), np.float32)}
    with on("sm_80"), simulated_gpu.simulate() as launches:
        won_by_cudnn(attend, X, X, X)
        check(ON_CUDA, inputs | {"is_causal": True})
    assert [name.split("_")[3] for name, _ in launches] == ["backward"] and not cudnn


@pytest.mark.interface
@pytest.mark.slow
@pytest.mark.parametrize(("lengths", "axes"), [(None, None), (150, None), (None, EXPLICIT), (150, "manual")], ids=str)
def test_jaxs_own_cudnn_rule_runs_each_pass_once(monkeypatch, lengths, axes):
    """Only its checks of the machine are replaced."""
    monkeypatch.setattr(jaxs_cudnn, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(jaxs_cudnn, "check_compute_capability", lambda capability: True)
    function, x = functools.partial(attend, key_value_seq_lengths=lengths), X
    mesh = axes and make_mesh(EXPLICIT, data=2)
    with on("sm_80"), warnings.catch_warnings(action="error"), jax.set_mesh(mesh):
        if axes:
            x = X.update(shape=(2, *X.shape[1:]), sharding=jax.NamedSharding(mesh, jax.P("data")))
        if axes == "manual":
            function = jax.shard_map(function, out_specs=jax.P("data"))
        simulated_gpu.install()
        won_by_cudnn(function, x, x, x)
        module = jax.jit(training(function)).trace(x, x, x).lower(lowering_platforms=("cuda",)).compiler_ir()
    PassManager.parse("builtin.module(inline,canonicalize)", module.context).run(module.operation)  # Drops dead code.
    text = str(module)
    assert sorted(re.findall(r"custom_call @\"?__cudnn\$(\w+)", text)) == ["fmhaSoftmax", "fmhaSoftmaxBackward"]
    assert "jax_attn_cuda" not in text and "CustomSPMDPartitioning" not in text


@pytest.mark.slow
def test_cudnn_wins_on_an_auto_mesh(cudnn):
    inputs = make_inputs(2, 70, heads=1, dtype=jnp.bfloat16)
    with on("sm_80"), simulated_gpu.simulate() as launches:
        won_by_cudnn(attend, *[X.update(shape=(1, 70, 1, 64))] * 3)
        with jax.set_mesh(make_mesh(AUTO, data=2)):
            got = jax.device_get(jax.jit(backward)(jax.device_put(inputs, jax.P("data"))))
    assert_matches_reference(ON_CUDA, got, inputs | {"is_causal": True})
    assert not launches


def test_where_cudnn_is_missing_its_win_gives_way_with_a_warning():
    if jax.default_backend() == "gpu":
        pytest.skip("it may be there")
    with on("sm_80"):
        simulated_gpu.install()
        won_by_cudnn(attend, X, X, X)
        with pytest.warns(UserWarning, match="cannot use the tuning file's choice of cudnn.*cuDNN"):
            assert "sm80_forward" in lowered(attend, X, X, X)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_100", pytest.param("sm_103", marks=sweep)])
def test_on_data_centre_blackwell_an_untuned_call_warns_once(cudnn, fastest, few_candidates, arch):
    with on(arch), simulated_gpu.simulate():
        with pytest.warns(UserWarning, match=r"cuDNN is probably several times as fast.*`jax_attn.tune") as caught:
            lowered(training(), X, X, X)
            lowered(attend, *[X.update(shape=(2, 200, 1, 64))] * 3)
        assert len(caught) == 1 and "several times as fast" in str(jax_attn.explain(X, X, X))

        choice.warn_once.cache_clear()
        with warnings.catch_warnings(action="error"):
            lowered(functools.partial(attend, implementation="cuda"), X, X, X)
            fastest(lambda attempt: attempt.candidate.implementation == "cudnn")
            jax_attn.tune(training(), X, X, X)
            assert "jax_attn_cuda" not in lowered(training(), X, X, X)
        assert jax_attn.explain(X, X, X, is_causal=True).implementation == "cudnn"


@pytest.mark.parametrize(
    ("arch", "dtype", "options"),
    [
        ("sm_120", "bfloat16", {}),
        ("sm_90", "bfloat16", {}),
        ("sm_100", "float32", {}),
        ("sm_100", "bfloat16", {"logits_soft_cap": 5}),
    ],
)
def test_no_such_advice_where_it_would_not_help(arch, dtype, options):
    x = X.update(dtype=dtype)
    assert "several times" not in str(jax_attn.explain(x, x, x, arch=arch, **options))


def test_where_tuning_cannot_help_the_advice_says_so_and_stays():
    call = problem_of(SampleCall(options=("bias",)), "sm_100")
    assert "`jax_attn.tune` will not choose it" in choice.doubt(call) == choice.doubt(call, is_tuned=True)
