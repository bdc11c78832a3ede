"""examples/train_sharded.py on every GPU that is present, through verified kernels, against the CPU kernels."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_attn._backends.cuda import verdicts
from support.cuda import faults
from support.harness import HARDWARE

pytestmark = pytest.mark.usefixtures("verifying", "others_may_promote")
EXAMPLE = Path(__file__).parents[4] / "examples/train_sharded.py"
FLAGS = "--steps 6 --layers 1 --sequence-length 96 --heads 2 --head-dim 16 --batch-size 4 --dtype bfloat16"
ON_THE_CPU = f"import runpy; print(runpy.run_path('{EXAMPLE}')['main']()['jax_attn'].losses.tolist())"


@pytest.fixture(scope="module")
def expected():
    command = [sys.executable, "-c", ON_THE_CPU, *FLAGS.split()]
    return json.loads(subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}).splitlines()[-1])


def assert_trains_as_the_cpu_does(expected, *flags):
    losses = runpy.run_path(str(EXAMPLE))["main"]([*FLAGS.split(), *flags])["jax_attn"].losses
    assert losses[-1] < losses[0] - 1
    np.testing.assert_allclose(losses, expected, rtol=2**-9)  # A quarter of bfloat16's spacing.


def kernels_by_outcome():
    found = verdicts.VerdictStore(jax.devices()[0]).all().values()
    return sorted((verdict.outcome.value, *verdict.kernel.split("_")[2:4]) for verdict in found)


def test_the_losses_are_those_of_the_cpu_kernels(backend, expected, capsys):
    assert_trains_as_the_cpu_does(expected, "--implementation", backend.implementation)
    assert f"Attention: {backend.implementation} on cuda" in capsys.readouterr().out
    family = backend.implementation.removeprefix("cuda_")
    assert kernels_by_outcome() == [("passed", family, "backward"), ("passed", family, "forward")]


@pytest.mark.skipif(len(HARDWARE) < 2, reason="needs Hopper")
def test_a_fault_in_hoppers_kernels_gives_one_warning_and_the_same_losses(expected):
    with faults.planted(faults.HOPPER), pytest.warns(UserWarning, match="falls back to `cuda_sm80`") as caught:
        assert_trains_as_the_cpu_does(expected)
    assert len([each for each in caught if "jax_attn" in str(each.message)]) == 1
    assert [found[:2] for found in kernels_by_outcome()] == [("passed", "sm80")] * 2 + [("wrong", "sm90")] * 2
