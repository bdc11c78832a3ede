"""`tune` with the simulator in place of a GPU, and a stand-in for cuDNN. The times mean nothing."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn.__main__ import _main as main
from jax_attn._backends.cuda import nvrtc
from jax_attn._backends.cuda.family import Family
from jax_attn._core import tuned, tuning_file
from jax_attn._problem.passes import BACKWARD, FORWARD
from jax_attn._problem.tuning import Candidate, Winner
from jax_attn._tools.cli.calls import SampleCall
from jax_attn._tools.cli.kernels import problem_of
from jax_attn._tools.tuner.tune import calls_in
from support.cuda.programs import backward
from support.harness import Backend, assert_matches_reference, check, make_inputs
from support.meshes import AUTO, make_mesh
from support.stand_in_driver import simulated_launches

BOTH_PASSES = ("forward", "backward")
pytestmark = pytest.mark.skipif(nvrtc.unavailable() is not None, reason="needs NVRTC")
sweep = pytest.mark.sweep

X = jax.ShapeDtypeStruct((1, 200, 1, 64), jnp.bfloat16)
attend = functools.partial(jax_attn.dot_product_attention, is_causal=True)
ROUNDED = {"is_causal": True, "precise_gradients": False}  # Only then may cuDNN run the forward pass.
rounded = functools.partial(jax_attn.dot_product_attention, **ROUNDED)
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


def won_by_cudnn(function, *arrays, passes=BOTH_PASSES):
    call = calls_in(function, *arrays)[0].call
    tuning_file.store(Winner(call.target.device_kind, call.tuning_key, each, Candidate("cudnn")) for each in passes)


def test_the_candidates_of_a_hopper_call(cudnn):
    def of(pass_, **sizes):
        candidates, refused = tuned.candidates(problem_of(SampleCall(**sizes), "sm_90a"), pass_)
        return [(name, dict(settings)) for name, settings in candidates], refused

    for pass_ in (FORWARD, BACKWARD):
        found, _ = of(pass_, options=("causal", "no-precise-gradients"))
        assert list(dict.fromkeys(name for name, _ in found)) == ["cuda_sm90", "cudnn", "cuda_sm80"]
        assert len({(each["queries"], each["keys"]) for name, each in found if name == "cuda_sm90"}) >= 4
    decoding, _ = of(FORWARD, batch=1, query_length=1, key_length=8192, key_heads=4)
    assert decoding[0][0] == "cuda_sm80" and len({each.get("splits") for _, each in decoding}) >= 4
    assert {each.get("heads_per_block") for _, each in of(BACKWARD, key_heads=4)[0]} >= {1, 2, 4}
    assert "`logits_soft_cap`" in of(FORWARD, options=("soft-cap",))[1]["cudnn"]
    assert "does not promise zeros" in of(FORWARD, options=("mask",))[1]["cudnn"]


@pytest.mark.slow
def test_each_pass_gets_its_own_winner_and_a_wrong_kernel_never_wins(fastest, few_candidates, capsys):
    def spoil_hoppers_backward(ptx):
        return ptx.replace("ex2.approx.ftz", "abs") if "sm90_backward" in ptx else ptx

    fastest(lambda attempt: attempt.candidate.implementation == "cuda_sm90")
    with on("sm_90"), simulated_launches.simulate(edit=spoil_hoppers_backward):
        jax_attn.tune(training(), X, X, X)
    printed = capsys.readouterr().out
    assert re.search(r"backward cuda_sm90 .*: WRONG", printed) and "forward cudnn: not tried" in printed

    with on("sm_90"), simulated_launches.simulate() as launches:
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
    with on("sm_90"), simulated_launches.simulate(seed=3):
        assert main(["tune", "--batch=1", "--heads=2", *flags.split()]) == 0
    printed = capsys.readouterr().out
    assert not re.search("WRONG|FAILED", printed) and printed.count("| cuda_sm") >= 10, printed


@sweep
@pytest.mark.parametrize(
    "flags",
    [
        "--query-length=5 --indices=20 --block-size=3 --causal --latent --value-head-dim=32 --reproducible",
        "--query-length=1 --indices=300 --return-weights --forward-only",
    ],
)
def test_every_sparse_candidate_builds_and_is_right(capsys, flags):
    sizes = "--batch=1 --heads=32 --key-heads=1 --head-dim=64 --key-length=90"
    with on("sm_90"), simulated_launches.simulate(seed=3):
        assert main(["tune", *sizes.split(), *flags.split()]) == 0
    printed = capsys.readouterr().out
    assert not re.search("WRONG|FAILED", printed) and printed.count("| cuda_sm80") >= 6, printed


@sweep
def test_the_table_of_defaults(file, fastest, capsys):
    fastest(lambda attempt: dict(attempt.candidate.settings)["stages"] == 3)
    with on("sm_90"), simulated_launches.simulate():
        assert (
            main(["tune", "--defaults", "64/64", "--batch=1", "--heads=1", "--head-dim=64", "--query-length=256"]) == 0
        )
    printed = capsys.readouterr().out
    assert re.search(r"\(64, 64\): Choices\((Forward\(192, 128, \w+, \w+, 3\), ){2}Backward", printed)
    assert "(256, 256): Choices(Forward(128, 80, False, True, 2)" in printed and not file.exists()


@pytest.mark.slow
@pytest.mark.parametrize("passes", [BOTH_PASSES, ["forward"], ["backward"]], ids="+".join)
def test_cudnns_passes_give_our_results_alone_or_beside_ours(cudnn, passes):
    """With NaN beyond the lengths, and an example that has no keys."""
    lengths = {"query_seq_lengths": np.array([70, 41, 70]), "key_value_seq_lengths": np.array([33, 70, 0])}
    inputs = make_inputs(3, 70, heads=2, key_heads=1, dtype=jnp.bfloat16) | lengths
    with on("sm_80"), simulated_launches.simulate() as launches:
        arrays = (inputs[name] for name in ("query", "key", "value"))
        won_by_cudnn(functools.partial(rounded, **lengths), *arrays, passes=passes)
        check(ON_CUDA, inputs | ROUNDED)
    assert [name.split("_")[3] for name, _ in launches] == [each for each in BOTH_PASSES if each not in passes]


@pytest.mark.slow
def test_a_gradient_of_the_log_sum_exp_stays_with_our_kernel(cudnn):
    inputs = make_inputs(1, 200, heads=1, dtype=jnp.bfloat16) | {"d_log_sum_exp": np.ones((1, 200, 1), np.float32)}
    with on("sm_80"), simulated_launches.simulate() as launches:
        won_by_cudnn(rounded, X, X, X)
        check(ON_CUDA, inputs | ROUNDED)
    assert [name.split("_")[3] for name, _ in launches] == ["backward"] and [name for name, _ in cudnn.lowered] == [
        "forward"
    ]


@pytest.mark.slow
def test_cudnn_wins_on_an_auto_mesh(cudnn):
    inputs = make_inputs(2, 70, heads=1, dtype=jnp.bfloat16)
    with on("sm_80"), simulated_launches.simulate() as launches:
        won_by_cudnn(rounded, *[X.update(shape=(1, 70, 1, 64))] * 3)
        with jax.set_mesh(make_mesh(AUTO, data=2)):
            got = jax.device_get(
                jax.jit(functools.partial(backward, attention=rounded))(jax.device_put(inputs, jax.P("data")))
            )
    assert_matches_reference(ON_CUDA, got, inputs | ROUNDED)
    assert not launches


def test_where_cudnn_is_missing_its_win_gives_way_with_a_warning():
    if jax.default_backend() == "gpu":
        pytest.skip("it may be there")
    with on("sm_80"):
        simulated_launches.install()
        won_by_cudnn(rounded, X, X, X)
        with pytest.warns(UserWarning, match="cannot use the tuning file's choice of cudnn.*cuDNN"):
            assert "sm80_forward" in lowered(rounded, X, X, X)


@pytest.mark.slow
@pytest.mark.parametrize("precise_gradients", [False, True])
def test_cudnn_wins_no_pass_that_would_cost_accuracy(cudnn, fastest, few_candidates, capsys, precise_gradients):
    fastest(lambda attempt: attempt.candidate.implementation == "cudnn")
    with on("sm_80"), simulated_launches.simulate():
        jax_attn.tune(training(functools.partial(attend, precise_gradients=precise_gradients)), X, X, X)
        explained = str(jax_attn.explain(X, X, X, is_causal=True, precise_gradients=precise_gradients))
    assert f"forward on {'cuda_sm80' if precise_gradients else 'cudnn'}, backward on cudnn" in explained
    assert not re.search("WRONG|FAILED", capsys.readouterr().out)


@pytest.mark.slow
def test_a_wrong_default_forward_kernel_spoils_no_backward_candidate(few_candidates, capsys):
    def spoil_hoppers_forward(ptx):
        return ptx.replace("ex2.approx.ftz", "abs") if "sm90_forward" in ptx else ptx

    with on("sm_90"), simulated_launches.simulate(edit=spoil_hoppers_forward):
        jax_attn.tune(training(), X, X, X)
    assert re.findall(r"(\w+ \w+) .*: WRONG", capsys.readouterr().out) == ["forward cuda_sm90"]
