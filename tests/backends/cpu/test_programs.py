"""The CPU kernels check a function's instructions and operands, whatever Python sends them."""

import functools

import jax
import numpy as np
import pytest

from jax_attn._api.attention import prepare_call
from jax_attn._backends.cpu import backend as cpu
from jax_attn._extension import native
from jax_attn._problem.derivatives import D_OUTPUT
from jax_attn._problem.operands import ROW_MAX, ROW_SUM
from jax_attn._problem.problem import Problem, Target
from support.harness import make_inputs
from support.random_cases import MASK_MODS, by_both_tokens, by_distance

NAMES = ("score_mod", "mask_mod", "change_gradients")


def refused():
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"CPU kernel: `\w+` (has|is|does)")


@pytest.fixture(scope="module")
def backward():
    """A valid backward call's inputs by name, and what runs the handler with some of them changed."""
    arguments, table = make_inputs(1, 20, 24, dim=8, dtype=np.float32), jax.numpy.ones((2, 16))
    rows = {
        D_OUTPUT: arguments.pop("d_output"),
        ROW_MAX: np.zeros((1, 2, 20), "f4"),
        ROW_SUM: np.ones((1, 2, 20), "f4"),
    }
    arguments["score_mod"] = lambda *rest: by_both_tokens(table, by_distance(table, *rest), *rest[1:])
    config, arrays, _ = prepare_call(**arguments, mask_mod=MASK_MODS[1])
    wanted = tuple(operand for operand in config.operands if operand.has_gradient)
    recorded, ffi_call = {}, jax.ffi.ffi_call

    def recording(target, results):
        def call(*inputs, **attributes):
            recorded.update(inputs=dict(zip(attributes["names"].split(), map(np.array, inputs), strict=False)))
            recorded.update(call=functools.partial(ffi_call(target, results), **attributes))
            return [np.zeros(x.shape, x.dtype) for x in results]

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "ffi_call", recording)
        cpu.Cpu().backward(Problem.create(config, Target("cpu"), arrays), arrays | rows, wanted)
    inputs, kernel = recorded["inputs"], jax.jit(recorded["call"])

    def call(inputs):
        return kernel(*inputs.values())

    with jax.default_device(jax.devices("cpu")[0]):
        call(inputs)
        yield inputs, lambda changes: jax.block_until_ready(call(inputs | changes))


@pytest.mark.parametrize("name", NAMES)
def test_a_damaged_program_is_refused_or_harmless(backward, name):
    """The sanitizers see this test too."""
    (inputs, run), rng, outcomes = backward, np.random.default_rng(0), set()
    for _ in range(400):
        program = inputs[name].copy()
        program.flat[rng.integers(program.size)] = rng.choice(
            [-1, 2**31 - 1, *rng.integers(len(native.cpu.OPERATIONS), size=6)]
        )
        try:
            run({name: program})
            outcomes.add("ran")
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            assert "jax_attn's CPU kernel: `" in str(error)
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}


def test_a_program_must_end_and_read_only_what_it_has(backward):
    inputs, run = backward
    for changes in [
        {"score_mod": inputs["score_mod"][:, :, :-1]},
        {"score_mod": inputs["score_mod"][:, :, 1:]},
        {"score_mod": inputs["change_gradients"]},
    ]:
        with refused():
            run(changes)


def test_operands_that_are_too_short_are_refused(backward):
    inputs, run = backward
    short = [name for name, x in inputs.items() if name.startswith("operand_") and x.shape[-1] in (20, 24, 43)]
    assert {inputs[name].shape[-1] for name in short} == {20, 24, 43}
    for changes in [
        *({name: inputs[name][..., 1:]} for name in short),
        {"mask_mod_tiles": np.ones((1, 1, 2), np.uint8)},
    ]:
        with refused():
            run(changes)


def test_no_index_reaches_beyond_its_table(backward):
    inputs, run = backward
    indices = (
        name for name, x in inputs.items() if name.startswith("operand_") and x.dtype == np.int32 and x.ndim == 3
    )
    results = run({name: np.full_like(inputs[name], 2**29 + 1) for name in indices})
    assert all(np.isfinite(x).all() for x in results)
