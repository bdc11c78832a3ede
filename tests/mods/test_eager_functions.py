"""Outside `jit`, a function's trace is reused for as long as nothing that the function reads has changed."""

import dataclasses
import functools
import itertools
import sys
import types
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._mods.tracing import frontend
from support.compilations import compilations

pytestmark = pytest.mark.interface
X = np.random.default_rng(0).standard_normal((1, 12, 2, 8), np.float32)
DISTANCES = np.arange(12)[:, None] - np.arange(12)
WIDTH = None


def assert_attends(function, visible=True, change=lambda scores: scores, name="mask_mod"):
    weights = np.exp(change(np.einsum("btnd,bsnd->bnts", X, X) / 8**0.5)) * visible
    expected = np.einsum("bnts,bsnd->btnd", weights / weights.sum(-1, keepdims=True), X)
    np.testing.assert_allclose(jax_attn.dot_product_attention(X, X, X, **{name: function}), expected, atol=2e-5)


@pytest.fixture
def work(monkeypatch):
    """A list that gains "trace" for each trace of a user's function, and "add_mods" for each run of the compiler."""
    done = []
    for name in ("trace", "add_mods"):
        function = getattr(frontend, name)
        monkeypatch.setattr(frontend, name, lambda *a, n=name, f=function, **k: done.append(n) or f(*a, **k))
    return done


# Each of these yields the same mask function for each of the `widths`, and changes only what that function reads.


def in_a_closure(widths):
    width = None
    function = lambda b, h, q, k: abs(q - k) < width  # noqa: E731
    for width in widths:  # noqa: B007
        yield function


def in_a_global_of_a_helper(widths):
    global WIDTH
    for WIDTH in widths:  # noqa: B007
        yield lambda b, h, q, k: is_near(q - k)


def is_near(distance):
    return (lambda: jnp.abs(distance) < WIDTH)()


def in_a_default(widths):
    def function(b, h, q, k, *, width=0):
        return abs(q - k) < width

    for function.__kwdefaults__["width"] in widths:
        yield function


def in_a_partial(widths):
    function = functools.partial(lambda b, h, q, k, width: abs(q - k) < width)
    for function.keywords["width"] in widths:
        yield function


def in_a_jax_array(widths):
    for table in (jnp.full(12, width) for width in widths):
        yield lambda b, h, q, k, table=table: abs(q - k) < table[q]


def in_an_attribute(holder, widths):
    for holder.width in widths:
        yield lambda b, h, q, k: abs(q - k) < holder.width


@dataclasses.dataclass(slots=True)
class Layer:
    width: int = 0

    def mask(self, b, h, q, k):
        return abs(q - k) < self.width

    @property
    def reach(self):
        return self.width - 1


class Settings(NamedTuple):
    layer: Layer


def in_a_method(widths):
    layer = Layer()
    for layer.width in widths:
        yield layer.mask


def in_a_named_tuple(widths):
    settings = Settings(Layer())
    for settings.layer.width in widths:
        yield lambda b, h, q, k: abs(q - k) < settings.layer.width


def in_a_property(widths):
    layer = Layer()
    for layer.width in widths:
        yield lambda b, h, q, k: abs(q - k) <= layer.reach


def in_an_item(holder, key, widths):
    for holder[key] in widths:
        yield lambda b, h, q, k: abs(q - k) < holder[key]


def in_a_numpy_array(widths):
    table = np.zeros(12, np.int32)
    for table[:] in widths:
        yield lambda b, h, q, k: abs(q - k) < jnp.array(table)[q]


def in_an_array_that_python_reads(widths):
    for array in map(jnp.array, widths):
        yield lambda b, h, q, k, array=array: abs(q - k) < int(array)


def in_an_iterator(widths):
    rest = iter(widths)
    return [lambda b, h, q, k: abs(q - k) < next(rest)] * len(widths)


def in_a_counter(widths):
    calls = -1

    def function(b, h, q, k):
        nonlocal calls
        calls += 1
        return abs(q - k) < widths[calls]

    return [function] * len(widths)


def behind_a_handler(widths):
    layer = Layer()

    def function(b, h, q, k):
        try:
            return abs(q - k) <= layer.reach
        except:  # noqa: E722
            return q == k

    for layer.width in widths:
        yield function


class Switch:
    def __init__(self, is_on):
        self.is_on = is_on

    def __bool__(self):
        return self.is_on


def in_the_truth_of_an_object(widths):
    for switch in (Switch(width == 3) for width in widths):
        yield lambda b, h, q, k, switch=switch: abs(q - k) < (3 if switch else 5)


def in_the_identity_of_a_function(widths):
    first, second = (lambda: None for _ in range(2))
    for chosen in (first if width == 3 else second for width in widths):
        yield lambda b, h, q, k, chosen=chosen: abs(q - k) < (3 if chosen is first else 5)


WIDTHS = (3, 5, 3, 5)
DESCRIBED = [in_a_closure, in_a_global_of_a_helper, in_a_default, in_a_partial, in_a_jax_array, in_a_method]
DESCRIBED += [in_a_named_tuple, in_the_identity_of_a_function]
DESCRIBED += [
    pytest.param(functools.partial(in_an_attribute, holder), id=f"in_{type(holder).__name__}")
    for holder in (types.SimpleNamespace(), types.ModuleType("settings"), type("Settings", (), {}))
]
TRACED = [in_a_property, in_a_numpy_array, in_an_array_that_python_reads, in_an_iterator, in_a_counter]
TRACED += [behind_a_handler, in_the_truth_of_an_object]
TRACED += [pytest.param(functools.partial(in_an_item, x, 0), id=f"in_{type(x).__name__}") for x in ([0], {})]


def work_of_each_call(functions, work):
    found = []
    for function, width in zip(functions, WIDTHS, strict=True):
        work.clear()
        assert_attends(function, abs(DISTANCES) < width)
        found.append(list(work))
    return found


@pytest.mark.parametrize("functions", DESCRIBED)
def test_a_change_is_seen_and_values_that_came_before_need_no_trace(functions, work):
    assert work_of_each_call(functions(WIDTHS), work)[2:] == [[], []]


@pytest.mark.parametrize("functions", TRACED)
def test_any_other_function_is_traced_once_in_each_call_but_not_compiled_again(functions, work):
    assert work_of_each_call(functions(WIDTHS), work)[2:] == [["trace"], ["trace"]]


def test_a_score_mod_follows_its_table_and_its_numbers(work):
    for calls, (cap, seed) in enumerate(itertools.product((2.0, 3.0), range(2))):
        slopes = np.random.default_rng(seed).random(2, np.float32)

        def score_mod(score, b, h, q, k, cap=cap, slopes=jnp.asarray(slopes)):  # noqa: B008
            return cap * jax.nn.tanh(score / cap) - slopes[h] * abs(q - k).astype(score.dtype)

        def change(scores, cap=cap, slopes=slopes):
            return cap * np.tanh(scores / cap) - slopes[:, None, None] * abs(DISTANCES)

        assert_attends(score_mod, change=change, name="score_mod")
        assert work.count("trace") == 1 + calls // 2


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x]], ids=["described", "traced"])
def test_numbers_that_are_equal_but_not_alike(wrap):
    for zero, visible in ((0.0, DISTANCES >= 0), (-0.0, DISTANCES <= 0)):
        zeros = wrap(zero)

        def function(b, h, q, k, zeros=zeros):
            return jnp.where(jnp.signbit(jnp.asarray(zeros).reshape(())), q <= k, q >= k)

        assert_attends(function, visible)


def test_a_setting_of_jax_that_changes_the_trace():
    def function(b, h, q, k):
        return abs(q - k) < jnp.asarray(1.0).dtype.itemsize

    assert_attends(function, abs(DISTANCES) < 4)
    with jax.enable_x64():
        assert_attends(function, abs(DISTANCES) < 8)


def test_a_side_effect_happens_in_each_call(capsys):
    def function(b, h, q, k):
        print("called", file=sys.stdout)
        return q >= k

    for _ in range(2):
        assert_attends(function, DISTANCES >= 0)
    assert capsys.readouterr().out == "called\n" * 2


def test_the_hoisted_values_are_one_program_whatever_their_numbers():
    x, documents = jnp.ones((1, 11, 1, 4)), jnp.arange(11)

    def attend(size):
        with compilations() as names:
            jax_attn.dot_product_attention(x, x, x, mask_mod=lambda b, h, q, k: documents[q] // size == k // size)
        return len(names)

    assert [attend(3), attend(4)] == [2, 0]


def test_a_function_that_is_a_pytree_follows_its_variables_too():
    """Calls on caches and packed sequences are one program, which must not take such a function as an argument."""
    cache, starts = jax_attn.KVCache.create(X.shape).append(X, X), np.array([0, 12])
    functions = in_a_closure([3, 5])
    function = jax.tree_util.Partial(next(functions))
    for width in (3, 5):
        expected = jax_attn.dot_product_attention(X, X, X, mask=abs(DISTANCES) < width)
        np.testing.assert_allclose(cache.attend(X, is_causal=False, mask_mod=function), expected, atol=2e-5)
        packed = jax_attn.varlen_attention(X[0], X[0], X[0], starts, mask_mod=function)
        np.testing.assert_allclose(packed, expected[0], atol=2e-5)
        next(functions, None)


def test_a_tuple_keeps_its_identity():
    def within(window, unlimited):
        return lambda b, h, q, k: q >= 0 if window is unlimited else abs(q - k) < window[0]

    window = (3,)
    assert_attends(within(window, window))
    assert_attends(within(window, tuple(iter(window))), abs(DISTANCES) < 3)


@pytest.mark.parametrize(("is_so", "x"), [(jnp.isscalar, np.array(3)), (jnp.iterable, np.arange(2))])
def test_a_library_function_that_inspects_any_object(is_so, x):
    assert_attends(lambda b, h, q, k: abs(q - k) < (3 if is_so(x) else 5), abs(DISTANCES) < 3)
