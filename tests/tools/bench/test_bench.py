"""The benchmark checks before it times, counts work rightly, and tells what became of each peer."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

from jax_attn.__main__ import _main as main
from jax_attn._extension import native
from jax_attn._problem.layout import Layout
from jax_attn._tools import machine
from jax_attn._tools.bench import contenders, ranking, report, suites, timing, with_jax
from jax_attn._tools.bench.case import Case
from jax_attn._tools.bench.derivatives import DERIVATIVES
from jax_attn._tools.bench.inputs import Inputs, lists_of
from jax_attn._tools.bench.runner import Runner
from jax_attn._tools.bench.suites import Group

SIZES = {"batch": 2, "queries": 64, "keys": 64, "heads": 4, "key_heads": 2, "head_dim": 16, "value_head_dim": 16}
CASE = Case(task="forward+backward", dtype="float32", causal=True, **SIZES)
MASKS = [None, "padding", "window", "packed", "packed-dense"]
TINY = "bench --suites forward --lengths 16 --head-dims 8 --dtypes float32 --seconds 0.001 --peers"


def measure(case, peers=("jax.nn-xla",), memory_limit=2**30, suite="test", **functions):
    lineup = contenders.find("cpu", None, peers)
    assert not lineup.absent
    for name, function in functions.items():
        lineup.contenders[name] = lambda inputs, function=function: with_jax.prepare(with_jax.Peer(function), inputs)
    runner = Runner(report.Report("", "", "cpu", "", {}), lineup, seconds=1e-3, memory_limit=memory_limit)
    runner._ceilings = lambda *_: (0, [])
    runner.measure(suite, Group([case]))
    return runner.report.rows[0].results


CASES = [
    *(replace(CASE, mask=mask) for mask in MASKS),
    replace(CASE, layout=Layout.TIME_MAJOR, dtype="bfloat16"),
    replace(CASE, layout=Layout.HEADS_FIRST),
    replace(CASE, task="forward", queries=1, causal=False, mask="part-filled"),
]
FUNCTIONS = [
    *(replace(CASE, mask=mask, as_function=True) for mask in (None, "window", "packed")),
    *(replace(CASE, mask=mask, as_function=True, causal=False) for mask in ("prefix", "neighbourhood")),
    replace(CASE, causal=False, relative_bias=True),
]


@pytest.mark.parametrize("peer", ["jax.nn-xla", pytest.param("torch-flash", marks=pytest.mark.peers)])
@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join(case.words()[-2:]))
@pytest.mark.slow
def test_every_contender_computes_the_same_case(case, peer, others_may_promote):
    for name, result in measure(case, [peer]).items():
        assert (result.status, len(result.seconds) >= 3) == ("ok", True), (name, result)


@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
@pytest.mark.peers
def test_an_inference_engine_runs_plain_forward_passes_and_refuses_others(engine):
    plain = replace(CASE, task="forward", key_heads=4)
    for case in (plain, replace(plain, causal=False), replace(plain, value_head_dim=8)):
        result = measure(case, [engine])[engine]
        assert (result.status, len(result.seconds) >= 3) == ("ok", True), (case, result)
    layouts = [{"layout": Layout.TIME_MAJOR}, {"layout": Layout.HEADS_FIRST}]
    for other in ({"dtype": "bfloat16"}, {"mask": "window"}, {"soft_cap": 3}, *layouts):
        assert measure(replace(plain, **other), [engine])[engine].status == "refused"
    assert engine not in measure(CASE, [engine])


def test_the_engines_are_imported_with_their_telemetry_off(tmp_path):
    """These stand-ins end the process if theirs would be on."""
    files = {
        "openvino_telemetry": "raise SystemExit('OpenVINO would report')",
        "openvino": "try: import openvino_telemetry\nexcept ImportError: opset13 = None",
        "onnx": "ModelProto = TensorProto = helper = None",
        "onnxruntime": "import os\ndisable_telemetry_events = list\n"
        "if os.getenv('ORT_DISABLE_TELEMETRY') != '1': raise SystemExit('ONNX Runtime would report')",
    }
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(text)
    program = "import jax_attn._tools.bench.with_openvino, jax_attn._tools.bench.with_onnxruntime"
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "ORT_DISABLE_TELEMETRY": "0"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


@pytest.mark.sweep
def test_a_shared_bias_and_short_documents_are_checked_too(others_may_promote):
    def no_bias(*arrays, **options):
        return jax.nn.dot_product_attention(*arrays)

    results = measure(replace(CASE, causal=False, shared_bias=True), wrong=no_bias)
    assert [result.status for result in results.values()] == ["ok", "ok", "wrong"], results
    documents = replace(CASE, mask="packed", document=32)
    assert [result.status for result in measure(documents).values()] == ["ok", "ok"]
    assert documents.flop() == 2 * 2 * 528 * 4 * 7 * 2 * 16


@pytest.mark.parametrize("peer", ["jax.nn-xla", pytest.param("torch-flex", marks=pytest.mark.peers)])
@pytest.mark.parametrize("case", FUNCTIONS, ids=lambda case: " ".join(case.words()[-2:]))
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_and_the_same_functions(case, peer, others_may_promote):
    results = measure(replace(case, task="forward") if peer == "torch-flex" else case, [peer], suite="functions")
    assert [result.status for result in results.values()] == ["ok", "ok"], results


@pytest.mark.parametrize(
    "task", [task if task == "jvp-of-grad" else pytest.param(task, marks=pytest.mark.sweep) for task in DERIVATIVES]
)
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:jax_attn runs derivatives above")
def test_derivatives_are_checked_too(task, others_may_promote):
    def without_the_keys_derivative(query, key, *arrays, **options):
        return jax.nn.dot_product_attention(query, jax.lax.stop_gradient(key), *arrays, **options)

    results = measure(replace(CASE, task=task), suite="derivatives", wrong=without_the_keys_derivative)
    assert [result.status for result in results.values()] == ["ok", "ok", "wrong"], results


@pytest.mark.parametrize(
    "stored",
    [
        {"page_size": 8, "cache_dtype": "int8", "mask": "uneven"},
        {"layers": 2, "scanned": True, "mask": "part-filled"},
        *(
            pytest.param(each, marks=pytest.mark.sweep)
            for each in [
                {"layers": 2},
                {"page_size": 8, "latent": True, "value_head_dim": 8},
                {"page_size": 1, "cache_dtype": "float8_e4m3fn"},
            ]
        ),
    ],
    ids=str,
)
@pytest.mark.slow
def test_stored_caches_are_checked_too(stored):
    results = measure(replace(CASE, task="forward", queries=1, keys=64, causal=False, **stored), suite="serving")
    assert [result.status for result in results.values()] == ["ok", "refused"], results


SPARSE = replace(CASE, key_heads=1, chosen=16)


@pytest.mark.parametrize(
    "changes",
    [
        {"block_size": 4, "latent": True, "value_head_dim": 8},
        {"task": "forward", "queries": 1, "causal": False, "page_size": 8},
        pytest.param({}, marks=pytest.mark.sweep),
        pytest.param({"task": "forward", "dtype": "bfloat16", "block_size": 8}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
@pytest.mark.slow
def test_sparse_cases_are_checked_too(changes):
    results = measure(replace(SPARSE, **changes), suite="sparse")
    assert [result.status for result in results.values()] == ["ok", "refused"], results


@pytest.mark.parametrize("block_size", [1, 4])
def test_a_sparse_case_counts_the_visible_keys_of_its_lists(block_size):
    case = replace(SPARSE, task="forward", block_size=block_size)
    lists = lists_of(case)[:, :, 0]
    times_chosen = (lists[..., None] == np.arange(64) // block_size).sum(axis=-2)
    assert times_chosen.max() == 1 and ((lists >= 0).sum(-1)[:, 16:] == 16 // block_size).all()
    assert case.flop() == (times_chosen * case.visible()).sum() * 4 * 2 * 2 * 16


@pytest.mark.slow
def test_rankings_are_checked_by_their_scores_and_by_their_keys():
    case = replace(SPARSE, task="top keys")
    results = measure(case, ["jax.nn-xla", "lax.top_k"], suite="top-keys")
    assert {name: result.status for name, result in results.items()} == {"jax_attn": "ok", "lax.top_k": "ok"}
    assert "lax.top_k" not in measure(replace(CASE, task="forward"), ["lax.top_k"])

    def other_keys(**arguments):
        indices, scores = ranking.chunked_top_keys(**arguments)
        return jax.numpy.where(indices > 0, indices - 1, indices), scores

    assert ranking.prepare(other_keys, Inputs(case)).check().error > 0.1


@pytest.mark.sweep
def test_the_sharded_training_step():
    case = replace(CASE, task="training step", key_heads=4, data_shards=2, model_shards=2)
    assert [result.status for result in measure(case).values()] == ["ok", "ok"]


def test_wrong_refusing_and_greedy_peers_are_shown_as_such_and_not_timed():
    def refuses(*arrays, **options):
        raise ValueError("not this shape")

    def exhausts(*arrays, **options):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    def no_key_gradient(query, key, value, **options):
        return jax.nn.dot_product_attention(query, jax.lax.stop_gradient(key), value, **options)

    def no_mask(*arrays, **options):
        return jax.nn.dot_product_attention(*arrays)

    results = measure(CASE, [], a=refuses, b=exhausts, c=no_key_gradient, d=no_mask)
    assert [result.status for result in results.values()] == ["ok", "refused", "out of memory", "wrong", "wrong"]
    assert [name for name, result in results.items() if result.seconds] == ["jax_attn"]
    assert results["a"].note == "not this shape"


def test_a_program_over_the_memory_limit_is_not_run():
    results = measure(replace(CASE, queries=512, keys=512), memory_limit=4 << 20)
    assert [result.status for result in results.values()] == ["ok", "out of memory"]


@pytest.mark.parametrize(
    ("mask", "pairs"),
    [(None, 2 * 2080), ("padding", 2080 + 136), ("window", 2 * (6 + 61 * 4)), ("packed", 2 * 16 * 10)],
)
def test_only_visible_pairs_count_as_work(mask, pairs):
    assert replace(CASE, mask=mask, task="forward").flop() == pairs * 4 * 2 * 2 * 16
    assert replace(CASE, mask=mask).flop() == pairs * 4 * 7 * 2 * 16


def test_samples_are_interleaved(monkeypatch):
    order = []
    monkeypatch.setattr(timing, "sample", lambda work, calls, on_cpu: order.append(work) or 0.05)
    samples = timing.interleave({name: (name, 0.3) for name in "ab"}, True, {})
    assert [len(taken) for taken in samples.values()] == [6, 6]
    assert {frozenset(pair) for pair in np.reshape(order, (-1, 2)).tolist()} == {frozenset("ab")}


def test_a_delayed_first_call_does_not_make_a_work_look_slow(monkeypatch):
    """Each sample also waits 0.4 ms for the device, which only many calls to a sample make negligible."""
    delays = iter([0.05])
    monkeypatch.setattr(timing, "sample", lambda work, calls, on_cpu: 2e-4 + next(delays, 4e-4) / calls)
    for taken in timing.interleave({name: (name, 0.2) for name in "ab"}, False, {}).values():
        assert np.median(taken) == pytest.approx(2e-4, rel=0.04)


def test_a_work_that_speeds_up_in_its_last_sample_keeps_the_others(monkeypatch):
    seconds = iter([0.1, 0.1])
    monkeypatch.setattr(timing, "sample", lambda work, calls, on_cpu: next(seconds, 0.01))
    assert timing.interleave({"a": ("a", 0.3)}, True, {}) == {"a": [0.1, 0.1, 0.01]}


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("full", [True, False])
def test_every_suite_has_valid_cases(on_cpu, full):
    for name in suites.SUITES:
        cases = [
            case
            for group in suites.groups_of(name, suites.Setup(on_cpu, full, cores=2, devices=4))
            for case in group.cases
        ]
        assert cases, name
        assert all(case.flop() > 0 and case.heads % case.key_heads == 0 for case in cases), name


@pytest.mark.parametrize("suite", suites.SUITES)
def test_a_dtypes_cases_do_not_depend_on_the_other_dtypes(suite):
    def groups(*dtypes):
        return suites.groups_of(suite, suites.Setup(True, False, cores=2, devices=4, dtypes=dtypes))

    assert groups("float32", "float16") == groups("float32") + groups("float16")


@pytest.mark.slow
def test_a_run_saves_what_it_prints(tmp_path, capsys):
    saved = str(tmp_path / "report.json")
    sizes = ["--lengths", "32", "--head-dims", "16", "--dtypes", "float32", "--seconds", "0.001"]
    assert main(["bench", "--suites", "forward", *sizes, "--peers", "jax.nn-xla", "--json", saved]) == 0
    printed = capsys.readouterr().out
    assert "jax_attn (cpu)" in printed and "Geometric means" in printed
    assert json.loads((tmp_path / "report.json").read_text())["version"] == 1
    assert main(["bench", "--load", saved, "--plot", str(tmp_path / "plot.png")]) == 0
    assert capsys.readouterr().out == printed
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load x.json --full", "cannot go with --full"),
        ("--suites decode --lengths 8", "sets the cases of forward, backward, derivatives, sparse"),
        ("--suites sparse --head-dims 8", "sets the cases of forward and backward"),
        ("--suites decode --peers jax.nn-cudnn", "needs a CUDA device"),
        ("--instruction-set sse2", "--instruction-set: invalid choice"),
        ("--suites decode --instruction-set portable --implementation xla", "is for the CPU kernels"),
        ("--plot plot.txt", "ends in .png"),
        ("--json no/such/folder.json", "--json cannot write"),
        ("--json /dev/null/report.json", "--json cannot write"),
        ("--load no-such-file.json", "--load cannot read no-such-file.json"),
        ("--seconds 0", "positive number"),
        ("--seconds long", "--seconds: needs a positive number"),
        ("--lengths 3000000000", "--lengths: needs at most"),
        ("--head-dims 3000000000", "--head-dims: needs at most"),
    ],
)
def test_bad_flags_end_with_a_message(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *flags.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("implementation", "platforms", "remedy"),
    [
        ("cuda", ["cpu"], "python -m jax_attn info"),
        ("cuda_sm90", ["cpu"], "python -m jax_attn info"),
        ("cudnn", ["cpu"], "python -m jax_attn info"),
        ("cpu", ["cuda", "cpu"], "JAX_PLATFORMS=cpu"),
    ],
)
def test_an_implementation_of_another_platform_is_refused_at_once(
    implementation, platforms, remedy, monkeypatch, capsys
):
    monkeypatch.setattr(machine, "devices", lambda: {name: [] for name in platforms})
    with pytest.raises(SystemExit, match="2"):
        main([*TINY.split(), "--implementation", implementation])
    printed, error = capsys.readouterr()
    assert not printed
    assert f"--implementation {implementation} cannot run on {platforms[0]}" in error and remedy in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--memory-limit 1e-9", "raise --memory-limit"), ("--implementation cpu --head-dims 20000", "--implementation")],
)
def test_a_run_that_measures_nothing_is_an_error_and_keeps_its_report(flags, message, tmp_path, capsys):
    saved = str(tmp_path / "report.json")
    with pytest.raises(SystemExit, match="2"):
        main([*TINY.split(), *flags.split(), "--json", saved])
    error = capsys.readouterr().err
    assert "jax_attn ran none of the 2 cases" in error and message in error
    assert main(["bench", "--load", saved]) == 0


def test_a_run_that_measures_some_cases_succeeds(monkeypatch, capsys):
    monkeypatch.setattr(Runner, "_ceilings", lambda *_: (0, []))
    assert main([*TINY.split(), "--implementation", "cpu", "--head-dims", "8", "20000"]) == 0
    assert "jax_attn, refused" in capsys.readouterr().out


def test_the_instruction_set_that_is_named_is_the_one_that_is_measured(monkeypatch):
    used, usual = [], native.cpu.chosen_variant(False, False, False, -1)
    monkeypatch.setattr(
        Runner, "measure", lambda *_: used.append(native.cpu.chosen_variant(False, False, False, -1)) or sys.exit()
    )
    for flags in (["--instruction-set", "portable"], []):
        with pytest.raises(SystemExit):
            main([*TINY.split(), *flags])
    assert used == ["portable", usual]


def test_a_format_that_matplotlib_cannot_write_here_ends_with_a_message(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.setenv("PATH", "")  # So that there is no TeX.
    report.Report("", "", "cpu", "", {}).save(tmp_path / "report.json")
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--load", str(tmp_path / "report.json"), "--plot", str(tmp_path / "plot.pgf")])
    assert "--plot cannot draw" in capsys.readouterr().err
