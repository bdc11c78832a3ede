"""Verification at first use, within one process: each way to call, each kind of kernel, and each verdict."""

import dataclasses
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_attn
from jax_attn.__main__ import _main as main
from jax_attn._backends.cuda import verdicts
from jax_attn._core import tuned, tuning_file
from jax_attn._core.verification import check, first_use
from jax_attn._problem.passes import FORWARD
from jax_attn._problem.tuning import Winner
from jax_attn._tools.tuner.tune import calls_in
from support import derivatives, harness, pools
from support.checked_kernels import kernels_of
from support.cuda import faults
from support.cuda.programs import OPTIONS, attention, backward, forward, ring
from support.harness import HARDWARE, assert_matches_reference, make_inputs
from support.random_cases import by_distance
from support.sparse import as_latent, sparse_inputs
from support.stand_in_driver import start

stand_in = start.driver  # None on a real GPU.
pytestmark = pytest.mark.usefixtures("verifying")
needs_hopper = pytest.mark.skipif(len(HARDWARE) < 2, reason="needs Hopper")
needs_the_stand_in = pytest.mark.skipif(not stand_in, reason="changes or watches the stand-in's driver")

INPUTS = make_inputs(4, 150, heads=1, dim=16, dtype=jnp.bfloat16)
QKV = [INPUTS[name] for name in ("query", "key", "value")]


def assert_right(got, inputs=INPUTS):
    assert_matches_reference(HARDWARE[0], jax.device_get(got), inputs | OPTIONS)


def explained():
    return jax_attn.explain(*QKV, is_causal=True)


def our_launches():
    return [launch for launch in stand_in.launched if launch.name.startswith("jax_attn")]


@needs_hopper
def test_a_healthy_kernel_is_checked_once_with_a_replay_and_explain_follows(capsys):
    assert str(explained()).count("will be checked on this GPU at its first use") == 3
    before = len(our_launches()) if stand_in else 0
    assert_right(forward(INPUTS))
    if stand_in:
        *of_the_check, _ = our_launches()[before:]
        assert len(of_the_check) == 4 and of_the_check[-1].in_graph and {each.blocks for each in of_the_check} == {2}
        forward(make_inputs(1, 333, heads=3, dim=16, dtype=jnp.bfloat16))["output"].block_until_ready()
        assert len(our_launches()) == before + 6
    assert "sm90_forward_bfloat16_d16 passed" in str(explained()) and "backward_bfloat16_d16 will be" in str(
        explained()
    )
    assert main(["info"]) == 0 and "1 kernels have passed on" in capsys.readouterr().out


@needs_hopper
def test_without_verification_the_planted_fault_gives_garbage(monkeypatch):
    monkeypatch.setenv("JAX_ATTN_VERIFY", "0")
    with faults.planted(faults.HOPPER), pytest.raises(AssertionError, match="output: error"):
        assert_right(forward(INPUTS))
    assert not verdicts.VerdictStore(jax.devices()[0]).all()
    assert "not checked, since JAX_ATTN_VERIFY is 0" in str(explained())


def on_mesh(kind, function=backward, spec=P("x"), inputs=INPUTS):  # noqa: B008
    devices = jax.devices()[:2]
    with jax.set_mesh(jax.make_mesh((len(devices),), "x", (jax.sharding.AxisType[kind],), devices=devices)):
        return jax.jit(function)(jax.device_put(inputs, spec))


def under_strict_settings():
    """The settings are global, so that they also reach the threads on which verification runs."""
    settings = {"jax_debug_nans": True, "jax_disable_jit": True, "jax_transfer_guard": "disallow_explicit"}
    inputs, before = jax.device_put(INPUTS), {name: getattr(jax.config, name) for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        with jax.transfer_guard("allow"), jax.enable_x64():
            return backward(inputs)
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


WAYS = {
    "eager": lambda: backward(INPUTS),
    "jit": lambda: jax.jit(backward)(INPUTS),
    "Auto mesh": functools.partial(on_mesh, "Auto"),
    "Explicit mesh": functools.partial(on_mesh, "Explicit"),
    "ring": functools.partial(on_mesh, "Auto", ring, P(None, "x")),
    "debugging settings": under_strict_settings,
}


@needs_hopper
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_wrong_hopper_kernel_gives_one_warning_and_right_results(way, capsys):
    with faults.planted(faults.HOPPER):
        with pytest.warns(UserWarning, match="falls back to `cuda_sm80`.*gave wrong results") as caught:
            got = way()
        assert len(caught) == 1 and "python -m jax_attn info" in str(caught[0].message)
        assert_right(got)
        if way is WAYS["jit"]:
            assert explained().implementation == "cuda_sm80" and "wrong" in explained().passed_over["cuda_sm90"]
            assert main(["info"]) == 0 and capsys.readouterr().out.count("gave wrong results") >= 2


def test_where_both_families_are_wrong_blockwise_serves_that_pass_alone():
    with faults.planted(faults.SOFTMAX), pytest.warns(UserWarning, match="falls back to `blockwise`") as caught:
        assert_right(jax.jit(backward)(INPUTS))
        details = str(explained())
    assert len(caught) == 1 and "plain JAX" in details and "backward_bfloat16_d16 passed" in details


def tangents():
    inputs = make_inputs(1, 40, heads=1, dim=16, dtype=jnp.bfloat16) | {"logits_soft_cap": 2.0}
    derivatives.check(HARDWARE[0], inputs, derivatives.FIRST[:1])


def pages():
    pool = pools.Pool([100, 40], [1, 3], dtype=jnp.bfloat16, dim=16, layers=3, stored=pools.INT8, scales="tokens")
    pool.check(HARDWARE[0], ragged=True)


def a_learned_table():
    inputs = make_inputs(1, 40, heads=1, dim=16, dtype=jnp.bfloat16)
    scaled = {"score_mod": lambda table, *scalars: by_distance(table, *scalars) * table[0, 0]}
    harness.check(HARDWARE[0], inputs | scaled | {"learned": np.linspace(0.5, 1, 16, dtype=np.float32)[None]})


def lists_of_keys():
    inputs = sparse_inputs(1, 3, 50, dim=16, dtype=jnp.bfloat16)
    harness.check(HARDWARE[0], as_latent(inputs) | {"return_weights": True})


@pytest.mark.parametrize(
    ("fault", "kernel", "call"),
    [
        (faults.TANGENT, "tangent", tangents),
        (faults.PAGES, "forward", pages),
        (faults.FUNCTION, "function_gradient", a_learned_table),
        (faults.SPARSE, "sparse_backward", lists_of_keys),
    ],
    ids=["tangent", "paged", "score_mod", "sparse"],
)
def test_every_kind_of_kernel_is_checked(fault, kernel, call):
    """On Hopper the other family takes over a paged call. It has no kernels of its own for the rest."""
    fallback = "`(blockwise|cuda_sm90)`" if call is pages else "`blockwise`"
    with faults.planted(fault), pytest.warns(UserWarning, match=f"{fallback}.*sm80_{kernel}.* gave wrong") as caught:
        call()
    assert len(caught) == 1


@needs_hopper
@needs_the_stand_in
def test_a_launch_that_is_refused_gives_way_in_this_process_alone(monkeypatch):
    with (
        monkeypatch.context() as patch,
        pytest.warns(UserWarning, match="`cuda_sm80`.*not be launched.*OUT_OF_RESOURCES"),
    ):
        patch.setattr(stand_in, "machine", dataclasses.replace(stand_in.machine, refuse="sm90_forward"))
        assert_right(forward(INPUTS))
    assert explained().implementation == "cuda_sm80"
    first_use._known.clear()  # As in the next process.
    assert explained().implementation == "cuda_sm90"


@pytest.mark.parametrize("ending", [KeyboardInterrupt, SystemExit])
def test_a_check_that_is_interrupted_vetoes_nothing(monkeypatch, ending):
    def interrupted(*_):
        raise ending

    with monkeypatch.context() as patch, pytest.raises(ending):
        patch.setattr(check, "_verdict_in_time", interrupted)
        forward(INPUTS)
    assert_right(forward(INPUTS))
    assert " passed" in str(explained())


def test_a_process_takes_the_verdict_of_another_that_is_running_the_kernel(monkeypatch):
    store, (use,) = verdicts.VerdictStore(jax.devices()[0]), kernels_of(forward, INPUTS)
    store.store(use.digest, verdicts.Verdict(use.name, verdicts.Outcome.RUNNING))
    threading.Timer(1, store.store, (use.digest, verdicts.Verdict(use.name, verdicts.Outcome.PASSED, "passed"))).start()
    monkeypatch.setattr(first_use, "check", None)
    jax.clear_caches()
    assert_right(forward(INPUTS))
    store.store(use.digest, verdicts.Verdict(use.name, verdicts.Outcome.RUNNING))  # A third process, which was slower.
    assert store.load(use.digest).outcome is verdicts.Outcome.PASSED


@needs_the_stand_in
def test_the_check_runs_on_the_default_device(gpus):
    before = len(stand_in.launched)
    with jax.default_device(gpus[-1]):
        assert_right(forward(INPUTS))
    assert {launch.device for launch in stand_in.launched[before:]} == {gpus[-1].id}


@pytest.mark.parametrize("name", ["cuda_sm80", "cuda"])
def test_a_named_implementation_raises(name):
    """It raises even on an Auto mesh, where verification runs within XLA's compiler."""
    way = WAYS["Auto mesh"] if name == "cuda" else lambda: forward(INPUTS)
    with faults.planted(faults.SOFTMAX), jax_attn.use_implementation(name):
        with pytest.raises(RuntimeError, match=r"gave wrong results.*Pass `implementation=None`"):
            way()
        if name == "cuda_sm80":
            assert explained().implementation is None and "would raise" in str(explained())


@pytest.mark.parametrize("broken", ["_cases", "_run"])
def test_a_check_that_cannot_run_stops_nothing_and_is_tried_again(monkeypatch, broken):
    def fail(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2 bytes.")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="unverified.*RESOURCE_EXHAUSTED") as caught:
        patch.setattr(check, broken, fail)
        assert_right(backward(INPUTS))
    assert len(caught) == 1 and "could not be checked" in str(explained())

    first_use._known.clear()  # As in the next process.
    jax.clear_caches()
    forward(INPUTS)
    assert "forward_bfloat16_d16 passed" in str(explained())


def test_kernels_for_another_gpu_are_not_checked():
    other = "sm_86" if jax.devices()[0].compute_capability != "8.6" else "sm_80"
    with faults.planted(faults.SOFTMAX), jax_attn.use_implementation(None, arch=other):
        assert "sm80_forward" in jax.jit(attention).lower(*QKV).as_text()
        assert f"not checked, since this process has no {other} GPU" in str(explained())


def test_a_bad_setting_is_an_error(monkeypatch):
    monkeypatch.setenv("JAX_ATTN_VERIFY", "off")
    with pytest.raises(ValueError, match="JAX_ATTN_VERIFY must be 0 or 1"):
        forward(INPUTS)


def test_a_cache_that_takes_no_writes_costs_only_another_check(verifying):
    verifying.mkdir(exist_ok=True)
    (verifying / "verdicts").write_text("not a folder")
    try:
        assert_right(forward(INPUTS))
        assert " passed" in str(explained())
    finally:
        (verifying / "verdicts").unlink()


@needs_hopper
def test_a_tuned_winner_that_is_wrong_gives_way_to_the_untuned_choice(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_ATTN_TUNING_FILE", str(tmp_path / "tuning.json"))
    query, key, value = QKV[0][:, :8], *QKV[1:]  # So few queries are cuda_sm80's by default.
    with faults.planted(faults.HOPPER):
        (use,) = calls_in(attention, query, key, value)
        winner = next(each for each in tuned.candidates(use.call, FORWARD)[0] if each.implementation == "cuda_sm90")
        tuning_file.store([Winner(use.call.target.device_kind, use.call.tuning_key, "forward", winner)])
        with pytest.warns(UserWarning, match="falls back to `cuda_sm80`"):
            got = attention(query, key, value)
    inputs = INPUTS | {"query": query, "d_output": query, "is_causal": True}
    assert_matches_reference(HARDWARE[0], {"output": np.asarray(got)}, inputs)
