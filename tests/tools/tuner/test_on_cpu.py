"""`tune` on the CPU kernels, whose candidates are instruction sets and sizes of blocks."""

import dataclasses
import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn.__main__ import _main as main
from jax_attn._backends.cpu import backend as cpu
from jax_attn._core.verification import reference
from jax_attn._extension import native
from jax_attn._problem.operands import KEY, OUTPUT, QUERY
from jax_attn._problem.passes import FORWARD
from jax_attn._problem.tuning import Candidate, Settings
from jax_attn._tools.tuner import samples, trials
from jax_attn._tools.tuner.tune import calls_in
from support import pools
from support.harness import ALL_AT_ONCE, Backend, check, make_inputs
from support.meshes import AUTO, EXPLICIT, make_mesh

X = jax.ShapeDtypeStruct((2, 96, 2, 16), jnp.float32)
attend = functools.partial(jax_attn.dot_product_attention, is_causal=True)
INSTRUCTION_SETS = [name for name in native.cpu.runnable_variants() if name != "portable" and "bf16" not in name]
needs_two_sets = pytest.mark.skipif(len(INSTRUCTION_SETS) < 2, reason="this processor has one instruction set")


def training(function=attend):
    return jax.grad(lambda *arrays: function(*arrays).sum(), (0, 1, 2))


def stored(file):
    (calls,) = json.loads(file.read_text())["devices"].values()
    return calls


def constants(lowered):
    """What each call of a CPU kernel is given, by name."""
    found = re.findall(r'constants = (?:dense<\[(.*?)\]>|array<f64: (.*?)>).*?names = "(.*?)"', lowered.as_text())
    numbers = ([float(x) for x in (dense or array).split(",")] for dense, array, _ in found)
    return [
        dict(zip(names.split()[::-1], each[::-1], strict=False))
        for each, (*_, names) in zip(numbers, found, strict=True)
    ]


def has_small_blocks(attempt):
    return ("block_kib", 320) in attempt.candidate.settings


@pytest.mark.interface
def test_the_winners_are_shown_stored_explained_and_used(file, fastest, capsys):
    fastest(has_small_blocks)
    step = jax.jit(training())
    assert ["resident_bytes" in each for each in constants(step.lower(X, X, X))] == [False] * 2

    jax_attn.tune(step, X, X, X)
    table = capsys.readouterr().out
    assert table.count("winner ") == 2 and table.count("untuned") == 2 and str(file) in table
    assert len(re.findall(r"\| (forward|backward) +\| cpu", table)) == 2 * 4 * max(1, len(INSTRUCTION_SETS))

    ((label, passes),) = stored(file).items()
    assert label.endswith("causal") and [passes[name]["settings"]["block_kib"] for name in passes] == [320, 320]
    assert [each["resident_bytes"] for each in constants(step.lower(X, X, X))] == [320 * 1024] * 2
    explanation = str(jax_attn.explain(X, X, X, is_causal=True))
    assert f"tuned for {cpu.processor()}, in {file}" in explanation and "320 KiB" in explanation
    assert "tuned" not in str(jax_attn.explain(X, X, X))
    check(Backend("cpu"), make_inputs(2, 96, dim=16, dtype=np.float32) | {"is_causal": True})


@pytest.mark.parametrize(
    "settings",
    [
        {"stored": np.int8, "scales": "tokens", "layers": 3},
        pytest.param({"latent": True, "value_dim": 16}, marks=pytest.mark.sweep),
    ],
    ids=["quantised", "latent"],
)
@pytest.mark.slow
def test_a_paged_call(file, settings, capsys):
    pool = pools.Pool([40, 90, 7], [1, 50, 2], dtype=np.float32, **settings)
    jax_attn.tune(*pools.jitted(jax_attn.paged_attention, pool.ragged()))
    assert not re.search("WRONG|FAILED", capsys.readouterr().out) and "pages of 16" in next(iter(stored(file)))
    pool.check(Backend("cpu"), ragged=True)


def test_a_lead_within_the_noise_changes_nothing():
    call = calls_in(attend, X, X, X)[0].call
    first, second = (Candidate("cpu", Settings.create(block_kib=kib)) for kib in (1280, 320))
    for seconds, winner in [(0.99, first), (0.97, second)]:
        attempts = [trials.Attempt(FORWARD, first, True, 1), trials.Attempt(FORWARD, second, False, seconds)]
        assert [each.candidate for each in trials.winners_of(call, attempts)] == [winner]


@needs_two_sets
@pytest.mark.slow
def test_both_passes_keep_one_instruction_set(file, fastest):
    """So that they find the same scores, even if only the forward pass was tuned."""
    other = INSTRUCTION_SETS[1]

    def uses_other(attempt):
        return ("instruction_set", other) in attempt.candidate.settings

    fastest(lambda attempt: uses_other(attempt) == (attempt.pass_ == FORWARD))
    jax_attn.tune(training(), X, X, X)
    (passes,) = stored(file).values()
    assert len({each["settings"]["instruction_set"] for each in passes.values()}) == 1

    fastest(uses_other)
    for _ in ("after both passes", "alone"):
        jax_attn.tune(attend, X, X, X)
        variants = [each["variant"] for each in constants(jax.jit(training()).lower(X, X, X))]
        assert variants == [native.cpu.VARIANTS.index(other)] * 2
        file.unlink()


def test_the_kernels_obey_the_instruction_set(file):
    """The portable build has no fused multiply-add on x86-64, so it rounds differently."""
    if "avx2" not in INSTRUCTION_SETS:
        pytest.skip("no build rounds otherwise than the portable one")
    call = calls_in(attend, X, X, X)[0].call
    arrays = dict.fromkeys(call.shapes, jax.random.normal(jax.random.key(0), X.shape))

    def output(**settings):
        problem = dataclasses.replace(call, settings=Settings.create(**settings))
        return np.asarray(jax.jit(functools.partial(cpu.Cpu().forward, problem))(arrays)[OUTPUT]).tobytes()

    wished = output(instruction_set="portable")
    assert wished != output() == output(block_kib=1)
    native.cpu.prefer_variant("portable")
    try:
        assert output() == wished
    finally:
        native.cpu.prefer_variant("")


@pytest.mark.parametrize("fault", ["wrong", "nan", "raises"])
def test_a_candidate_that_fails_is_reported_and_never_chosen(file, fastest, monkeypatch, capsys, fault):
    forward = cpu.Cpu.forward

    def faulty(self, problem, arrays):
        results = forward(self, problem, arrays)
        if ("block_kib", 320) not in problem.settings:
            return results
        if fault == "raises":
            raise RuntimeError("planted")
        return results | {OUTPUT: results[OUTPUT].at[0, 50, 0, 3].add(0.01 if fault == "wrong" else np.nan)}

    monkeypatch.setattr(cpu.Cpu, "forward", faulty)
    fastest(has_small_blocks)
    jax_attn.tune(attend, X, X, X)
    expected = "FAILED: RuntimeError: planted" if fault == "raises" else "WRONG: error .* in output"
    assert re.search(rf"forward cpu block_kib=320 instruction_set=\w+: {expected}", capsys.readouterr().out)
    assert [passes["forward"]["settings"]["block_kib"] for passes in stored(file).values()] == [1280]


def test_with_no_right_candidate_there_is_no_winner(file, monkeypatch):
    backward = cpu.Cpu.backward
    monkeypatch.setattr(
        cpu.Cpu, "backward", lambda *given: (found := backward(*given)) | {KEY.gradient: -found[KEY.gradient]}
    )
    with pytest.raises(RuntimeError, match="No candidate was right for the backward pass of call 1"):
        jax_attn.tune(training(), X, X, X)
    assert [list(passes) for passes in stored(file).values()] == [["forward"]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, bias: attend(x, x, x, bias.astype(jnp.bfloat16)),
        lambda x, bias: attend(x, x, x, bias, local_window_size=0),
        pytest.param(lambda x, bias: attend(x, x[:, :1], x[:, :1]), marks=pytest.mark.sweep),
    ],
    ids=["a narrower bias", "gradients that cancel", "one key"],
)
@pytest.mark.slow
def test_rounding_is_not_taken_for_a_fault(monkeypatch, capsys, function):
    monkeypatch.setattr(cpu, "_BLOCK_KIB", cpu._BLOCK_KIB[:1])
    x, bias = X.update(shape=(2, 256, 4, 64)), X.update(shape=(256, 256))
    jax_attn.tune(jax.grad(lambda *arrays: function(*arrays).sum(), (0, 1)), x, bias)
    assert "WRONG" not in capsys.readouterr().out


@pytest.mark.slow
def test_a_call_with_functions(file, monkeypatch, capsys):
    """The kernel takes a logarithm of made-up data, and the learned array's gradient is checked too."""
    monkeypatch.setattr(cpu, "_BLOCK_KIB", cpu._BLOCK_KIB[:1])

    def loss(x, weights, ids):
        return attend(
            *(x, x, x),
            score_mod=lambda score, b, h, q, k: score + jnp.log(weights[q] + weights[k]),
            mask_mod=lambda b, h, q, k: ids[q] == ids[k],
        ).sum()

    jax_attn.tune(jax.grad(loss, (0, 1)), X, X.update(shape=(96,)), X.update(shape=(96,), dtype=jnp.int32))
    assert "WRONG" not in capsys.readouterr().out
    (label,) = stored(file)
    assert "score-mod" in label and "mask-mod" in label


@pytest.mark.parametrize(
    "placed", [{"causal_alignment": "bottom_right"}, {"query_positions": [5], "key_value_positions": np.arange(8192)}]
)
def test_made_up_queries_see_keys_through_a_narrow_window(placed):
    query, key = (X.update(shape=(2, length, 1, 8)) for length in (1, 8192))
    function = functools.partial(attend, key_value_seq_lengths=[9, 9], local_window_size=(16, 0), **placed)
    call = calls_in(function, query, key, key)[0].call
    assert (reference.run_pass(call, FORWARD, samples.arrays_for(call))[1][OUTPUT] != 0).all()


@pytest.mark.parametrize("place", ["folder", "folder/kept/tuning.json"])
def test_a_place_that_cannot_hold_the_file_is_refused_untouched(tmp_path, monkeypatch, place):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/kept").touch()
    monkeypatch.setenv("JAX_ATTN_TUNING_FILE", str(tmp_path / place))
    with pytest.raises(OSError, match=r"cannot write the tuning file.*Set JAX_ATTN_TUNING_FILE"):
        jax_attn.tune(attend, X, X, X)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["folder", "kept"]


def test_what_cannot_be_tuned_says_so(file):
    for function in (lambda *arrays: arrays, functools.partial(attend, implementation="xla")):
        with pytest.raises(ValueError, match="nothing to tune"):
            jax_attn.tune(function, X, X, X)
    with pytest.raises(TypeError, match="`function` must be callable"):
        jax_attn.tune(X, X)
    assert not file.exists()


def sizes_in(calls):
    return sorted((use.call.shapes[QUERY].shape, list(use.passes)) for use in calls)


def test_calls_are_found_under_transformations_and_are_not_run():
    @functools.partial(jax.jit, static_argnames="layers")
    def model(x, layers):
        jax.debug.callback(pytest.fail, "it ran")
        x = jax.lax.scan(lambda x, _: (jax.checkpoint(attend)(x, x, x), None), x, length=layers)[0]
        return jax.vmap(attend)(*[x.reshape(4, 1, 48, 2, 16)] * 3).sum() + attend(x, x, x).sum()

    assert sizes_in(calls_in(model, X, layers=3)) == [((2, 96, 2, 16), ["forward"]), ((4, 1, 48, 2, 16), ["forward"])]
    assert [list(use.passes) for use in calls_in(jax.grad(lambda x: model(x, 2)), X)] == [["forward", "backward"]] * 2


@pytest.mark.interface
@pytest.mark.parametrize("kind", [EXPLICIT, AUTO], ids=["explicit", "auto"])
def test_a_sharded_call_is_tuned_at_its_size_on_one_device(file, fastest, kind):
    """The compilation cache is on. It must neither hide the call from the tuner, nor serve the untuned program."""
    fastest(has_small_blocks)
    mesh = make_mesh(kind, data=2, model=2)
    x = jax.ShapeDtypeStruct(
        (4, 96, 4, 16), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P("data", None, "model"))
    )
    with jax.set_mesh(mesh):
        step = jax.jit(attend)
        assert "resident_bytes" not in step.lower(x, x, x).compile().as_text()
        jax_attn.tune(step, x, x, x)
        assert "resident_bytes" in step.lower(x, x, x).compile().as_text()
        assert "tuned for" in str(jax_attn.explain(x, x, x, is_causal=True))
    assert [label.split(", ")[0] for label in stored(file)] == ["query float32[2,96,2,16]"]


def test_the_blocks_of_a_ring_are_tuned(file, fastest):
    fastest(has_small_blocks)
    tokens = jax.P(None, "ring")
    ring = functools.partial(jax_attn.ring_attention, axis_name="ring", is_causal=True)
    with jax.set_mesh(mesh := make_mesh(EXPLICIT, ring=2)):
        x = X.update(sharding=jax.NamedSharding(mesh, tokens))
        step = jax.jit(training(jax.shard_map(ring, in_specs=tokens, out_specs=tokens)))
        jax_attn.tune(step, x, x, x)
        assert {each["resident_bytes"] for each in constants(step.lower(x, x, x))} == {320 * 1024}


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(
            [*(f"--{name}" for name in ALL_AT_ONCE), "--time-major", "--query-length=70", "--key-length=90"],
            marks=pytest.mark.sweep,
        ),
        ["--offset", "--causal", "--shared-keys", "--query-length=1", "--key-length=300", "--forward-only"],
    ],
    ids=["every option", "decoding"],
)
def test_the_command(file, capsys, monkeypatch, flags):
    monkeypatch.setattr(reference, "_MAX_SCORES_AT_ONCE", 0)  # As for a large call.
    assert main(["tune", "--batch=2", "--heads=4", "--key-heads=2", "--head-dim=16", *flags]) == 0
    assert not re.search("WRONG|FAILED", capsys.readouterr().out)
    assert [len(passes) for passes in stored(file).values()] == [1 if "--forward-only" in flags else 2]


@pytest.mark.parametrize(
    ("flags", "message"), [(["--defaults"], "needs a CUDA device"), (["--defaults", "--causal"], "only their sizes")]
)
def test_the_command_refuses(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(["tune", *flags])
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("key_bounds", [None, [0, 7, 8, 90]], ids=["self-attention", "own keys"])
def test_packed_sequences_are_tuned_on_samples_that_agree_with_the_definition(file, key_bounds, capsys):
    packed = functools.partial(jax_attn.varlen_attention, cu_seqlens_q=[0, 5, 5, 96], cu_seqlens_k=key_bounds)
    jax_attn.tune(training(functools.partial(packed, is_causal=True)), *[X.update(shape=X.shape[1:])] * 3)
    ((key, passes),) = stored(file).items()
    assert "sequence-bounds" in key and passes.keys() == {"forward", "backward"}
    assert not re.search(r"^(forward|backward) .*: ", capsys.readouterr().out, re.MULTILINE), "a candidate failed"
