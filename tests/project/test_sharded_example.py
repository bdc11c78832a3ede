"""examples/train_sharded.py. CI also runs it as the README does."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

from support.harness import SM80, SM90

SMALL = "--steps 12 --layers 1 --sequence-length 64 --head-dim 8"


@pytest.fixture(scope="module")
def main():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/train_sharded.py"))["main"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "flags",
    [
        "--mesh 2 2 --context 2",
        "--mesh 2 2 --context 2 --context-method zigzag",
        "--mesh 2 1 --context 4 --context-method ring",
        "--mesh 2 2 --context 2 --context-method ulysses",
    ],
)
def test_the_loss_falls_as_it_does_with_jax_nn(main, flags, capsys, others_may_promote):
    runs = main(f"{SMALL} {flags} --compare".split())
    assert runs["jax_attn"].losses[-1] < runs["jax_attn"].losses[0] - 1
    np.testing.assert_allclose(runs["jax_attn"].losses, runs["jax.nn"].losses, rtol=1e-4)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("Attention: cpu", "tokens/s", "as fast"))


@pytest.mark.slow
@pytest.mark.parametrize("family", [SM80, SM90], ids=str)
def test_the_cuda_kernels_train_as_the_cpus_do(main, family, capsys, others_may_promote):
    """In the simulator, on the default text, with the batch and the heads sharded over four devices."""
    flags = "--steps 8 --layers 1 --sequence-length 160 --heads 2 --mesh 2 2 --batch-size 2 --dtype bfloat16"
    expected = main([*flags.split(), "--implementation", "cpu"])["jax_attn"].losses
    with family.active(seed=3) as launches:
        losses = main([*flags.split(), "--implementation", family.implementation])["jax_attn"].losses
    assert f"Attention: {family.implementation}" in capsys.readouterr().out
    assert len(launches) == 8 * 4 * 2  # Steps, devices and passes.
    assert losses[-1] < losses[0] - 1
    np.testing.assert_allclose(losses, expected, rtol=2**-9)  # A quarter of bfloat16's spacing.


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mesh 2 4 --heads 6", "--heads must be a multiple of 4"),
        ("--mesh 4 4", "--mesh and --context ask for 16 devices"),
        ("--context 16", "--mesh and --context ask for 16 devices"),
        ("--head-dim 7", "--head-dim must be even"),
        ("--steps many", "--steps: needs a positive integer"),
        ("--seed -1", "--seed must be"),
        (f"--seed {2**63}", "--seed must be"),
        ("--learning-rate nan", "--learning-rate must be"),
        ("--learning-rate -1", "--learning-rate must be"),
        ("--text no-such-file", "--text cannot read no-such-file"),
        ("--implementation cuda", "needs a CUDA device"),
        ("--implementation fast", "`implementation`"),
    ],
)
def test_bad_flags_end_with_a_message(main, flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*SMALL.split(), *flags.split()])
    assert message in capsys.readouterr().err


def test_running_out_of_memory_ends_with_a_message(main, monkeypatch, capsys):
    def exhausts(*arguments):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 128 bytes.")

    monkeypatch.setattr("flax.nnx.jit", exhausts)
    with pytest.raises(SystemExit, match="2"):
        main(SMALL.split())
    assert "128 bytes. Lower --batch-size" in capsys.readouterr().err
