"""examples/train_sharded.py on every GPU that is present, against the CPU kernels in a process of their own."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.sweep
EXAMPLE = Path(__file__).parents[2] / "examples/train_sharded.py"
FLAGS = "--steps 6 --layers 1 --sequence-length 96 --heads 2 --head-dim 16 --batch-size 4 --dtype bfloat16"
ON_THE_CPU = f"import runpy; print(runpy.run_path('{EXAMPLE}')['main']()['jax_attn'].losses.tolist())"


@pytest.fixture(scope="module")
def expected():
    command = [sys.executable, "-c", ON_THE_CPU, *FLAGS.split()]
    return json.loads(subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}).splitlines()[-1])


def test_the_losses_are_those_of_the_cpu_kernels(backend, expected, capsys, others_may_promote):
    losses = runpy.run_path(str(EXAMPLE))["main"]([*FLAGS.split(), "--implementation", backend.implementation])[
        "jax_attn"
    ].losses
    assert f"Attention: {backend.implementation} on cuda" in capsys.readouterr().out
    assert losses[-1] < losses[0] - 1
    np.testing.assert_allclose(losses, expected, rtol=2**-9)  # A quarter of bfloat16's spacing.
