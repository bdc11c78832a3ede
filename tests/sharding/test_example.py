"""examples/train_sharded.py. CI also runs it as the README does."""

import runpy
from pathlib import Path

import numpy as np
import pytest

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
    ],
)
def test_the_loss_falls_as_it_does_with_jax_nn(main, flags, capsys):
    runs = main(f"{SMALL} {flags} --compare".split())
    assert runs["jax_attn"].losses[-1] < runs["jax_attn"].losses[0] - 1
    np.testing.assert_allclose(runs["jax_attn"].losses, runs["jax.nn"].losses, rtol=1e-4)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("Attention: cpu", "tokens/s", "as fast"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mesh 2 4 --heads 6", "--heads must be a multiple of 4"),
        ("--text no-such-file", "no-such-file"),
        ("--implementation cuda", "needs a CUDA device"),
        ("--implementation fast", "`implementation`"),
    ],
)
def test_bad_flags_end_with_a_message(main, flags, message, capsys):
    with pytest.raises(SystemExit):
        main(flags.split())
    assert message in capsys.readouterr().err
