"""Draws hand-written attention in random spellings, and look-alikes that are not attention."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FILLS = (-1e9, -1e9, -1e30, float(np.finfo(np.float32).min), -np.inf, -1e4, -3.0)
MASKS = ("tril", "causal", "strict", "window", "lengths", "left", "queries", "segments", "dense", "prefix", "sliced")
MASKS += ("parts", "rows")
BIASES = ("dense", "keys", "queries", "alibi", "table", "pairs", "product", "padding")
SOFTMAXES = ("jax", "jax", "where", "written", "unshifted", "log", "logsumexp", "reciprocal", "late", "gated")
SINKS = ("last", "first", "written", "pad")
LOOK_ALIKES = (
    *("over queries", "over heads", "other mask", "used twice", "returned", "squared", "other sum", "stop_gradient"),
    *("per key", "epsilon", "transposed", "rows normalised", "scores twice"),
)


@dataclass
class Spelling:
    """A function of a dictionary of float arrays. Its choices are made once, so that each trace gives the same."""

    seed: int
    look_alike: str | None = None
    choices: list[str] = field(default_factory=list)  # Those of the last trace, for a failing test's message.
    tolerance: float = 1e-4

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        pick = lambda *sizes: int(rng.choice(sizes))  # noqa: E731
        is_square = self.look_alike or rng.random() < 0.6
        keys = pick(6, 12, 35)
        self.sizes = {"a": pick(1, 1, 2), "b": pick(1, 2, 3), "k": pick(1, 2), "g": pick(1, 2, 3), "s": keys}
        self.sizes |= {"t": keys if is_square else pick(1, 4, 20, 40), "d": pick(4, 16), "e": pick(3, 16)}
        self.sizes["n"] = self.sizes["k"] * self.sizes["g"]
        shapes = {"query": "abtnd", "key": "abskd", "value": "abske", "dense": "nts", "keys": "bs", "queries": "at"}
        shapes |= {"heads": "n", "pairs": "tsd", "rope": "absd", "weights": "dn", "temperature": ""}
        self.arrays = {name: self._normal(rng, self.shape(axes)) for name, axes in shapes.items()}
        self.arrays |= {"table": self._normal(rng, (7, self.sizes["n"])), "kinds": self._normal(rng, (3, 3))}

    @staticmethod
    def _normal(rng, shape):
        return np.asarray(rng.normal(size=shape), np.float32)

    def shape(self, axes):
        return tuple(self.sizes[axis] for axis in axes)

    def __call__(self, arrays):
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return _Draw(self, arrays).run()


class _Draw:
    """One trace. `self.axes` spells the present order of the scores' axes, by the letters of `Spelling.sizes`."""

    def __init__(self, spelling, arrays):
        self.spelling, self.arrays, self.sizes = spelling, arrays, spelling.sizes
        self.rng, self.axes, self.masks = np.random.default_rng([spelling.seed, 1]), "", []
        self.has_fills = False
        spelling.choices = [str(spelling.sizes)]

    def pick(self, *options):
        self.spelling.choices.append(repr(choice := options[self.rng.integers(len(options))]))
        return choice

    def shuffled(self, axes):
        return "".join(self.rng.permutation(list(axes))) if self.pick("ordered", "shuffled") == "shuffled" else axes

    def aligned(self, x, axes):
        """Gives an array with the named axes those of the scores, to be broadcast."""
        x = jnp.transpose(x, [axes.index(axis) for axis in self.axes if axis in axes])
        return x.reshape([self.sizes[axis] if axis in axes else 1 for axis in self.axes])

    def index(self, axis):
        return self.aligned(jnp.arange(self.sizes[axis]), axis)

    def integers(self, axes, end):
        return self.aligned(jnp.asarray(self.rng.integers(0, end, self.spelling.shape(axes), np.int32)), axes)

    def run(self):
        # Masks are made before a wrapper is entered, as a model makes them once for all of its layers.
        self.axes = self.shuffled("abnts")
        self.masks = [self.mask(self.pick(*MASKS)) for _ in range(self.pick(0, 1, 1, 2))]
        query, wrapper = self.arrays["query"], self.pick("none", "none", "jit", "checkpoint", "scan", "cond")
        if wrapper == "scan":
            return lax.scan(lambda _, x: (None, self.attention(x)), None, jnp.stack([query, -query]))[1]
        if wrapper == "cond" and self.spelling.look_alike != "returned":
            return lax.cond(query.max() < 99, self.attention, lambda _: jnp.zeros(self.spelling.shape("abtne")), query)
        return {"jit": jax.jit, "checkpoint": jax.checkpoint}.get(wrapper, lambda f: f)(self.attention)(query)

    def attention(self, query):
        scores = self.product("abtnd", query, "abskd", self.arrays["key"], self.axes)
        if self.pick("one product", "one product", "rotary part") == "rotary part":
            scores += jnp.einsum(f"abtnd,absd->{self.axes}", query[..., ::-1], self.arrays["rope"])
        steps = ["scale"] * 2 + ["bias"] * 3 + ["cap", "temperature", "per head", "function", "reshape", "floor"]
        steps = [*(self.pick(*steps) for _ in range(self.pick(0, 1, 2, 3))), *self.masks]
        if self.pick("masks last", "any order") == "any order":
            steps = [steps[at] for at in self.rng.permutation(len(steps))]
        for step in steps:
            scores = self.change(scores, step) if isinstance(step, str) else self.hide(scores, step)
        if self.spelling.look_alike:
            return self.look_alike(scores)
        if self.pick("no sinks", "no sinks", "no sinks", "sinks") == "sinks":
            return self.output(self.after(self.with_sinks(scores, self.pick(*SINKS))))
        if (kind := self.pick(*SOFTMAXES)) == "late":
            weights = jnp.exp(scores - scores.max(self.axes.index("s"), keepdims=True))
            return self.output(weights, "einsum") / jnp.einsum(f"{self.axes}->abtn", weights)[..., None]
        return self.output(self.after(self.softmax(scores, kind)))

    def product(self, left_axes, left, right_axes, right, result_axes, how=None):
        """`einsum`, where `left` has all heads n, and `right` has only the KV heads k."""
        group, how = self.sizes["g"], how or self.pick("einsum", "grouped", "matmul", "vmap", "swapped")
        if how == "grouped":
            left_axes, grouped_axes = (axes.replace("n", "kg") for axes in (left_axes, result_axes))
            left = left.reshape(self.spelling.shape(left_axes))
            result = jnp.einsum(f"{left_axes},{right_axes}->{grouped_axes}", left, right)
            return result.reshape(self.spelling.shape(result_axes))
        right, right_axes = jnp.repeat(right, group, right_axes.index("k")), right_axes.replace("k", "n")
        if how in ("einsum", "swapped"):
            (first, x), (second, y) = [(left_axes, left), (right_axes, right)][:: 1 if how == "einsum" else -1]
            return jnp.einsum(f"{first},{second}->{result_axes}", x, y)
        (summed,), (free,) = set(left_axes) - set(result_axes), set(right_axes) - set(left_axes)
        left = jnp.einsum(f"{left_axes}->abnt{summed}", left)
        right = jnp.einsum(f"{right_axes}->abn{summed}{free}", right)
        multiply = jnp.matmul if how == "matmul" else jax.vmap(jax.vmap(jax.vmap(jnp.dot)))
        return jnp.einsum(f"abnt{free}->{result_axes}", multiply(left, right))

    def output(self, weights, how=None):
        return self.product(self.axes, weights, "abske", self.arrays["value"], "abtne", how)

    def mask(self, kind):
        query, key, (queries, keys) = self.index("t"), self.index("s"), self.spelling.shape("ts")
        match kind:
            case "tril":
                return self.aligned(jnp.tril(jnp.ones((queries, keys), bool), self.pick(0, keys - queries, 2)), "ts")
            case "causal" | "strict":
                return ~(key > query) if kind == "causal" else key < query
            case "window":
                return abs(query - key) < 3 if self.pick("abs", "left") == "abs" else query - key <= 2
            case "lengths":
                return key < self.integers("b", keys + 2)
            case "left":
                return key >= self.integers("ab", keys)
            case "queries":
                return query <= self.integers("b", queries) if self.pick(0, 1) else self.integers("bt", 3) > 0
            case "segments":
                return self.integers("bt", 2) == self.integers("bs", 3)
            case "dense":
                return self.integers(self.pick("bts", "nts", "abnts"), 3) > 0
            case "prefix":
                return (key <= query) | (key < self.integers("b", keys))
            case "parts":
                cuts = sorted(self.rng.integers(0, keys + 1, 2))
                parts = [self.mask(self.pick("tril", "left", "dense", "segments")) for _ in range(3)]
                shape, axis = (
                    jnp.broadcast_shapes(query.shape, key.shape, *(x.shape for x in parts)),
                    self.axes.index("s"),
                )
                return jnp.concatenate(
                    [jnp.split(jnp.broadcast_to(x, shape), cuts, axis)[at] for at, x in enumerate(parts)], axis
                )
            case "rows":
                rows = jnp.asarray(self.rng.integers(-9, 60, self.spelling.shape("bt"), np.int32))
                return self.aligned(jnp.tri(50, keys, dtype=bool)[rows], "bts")
        whole = jnp.triu(jnp.ones((50, 50)), -4)
        start = self.pick(0, 7, jnp.asarray(self.rng.integers(0, 60, dtype=np.int32)))
        return self.aligned(lax.dynamic_slice(whole, (start, 3), (queries, keys)), "ts") == 1

    def hide(self, scores, mask):
        fill, how = self.pick(*FILLS), self.pick("where", "where", "negated", "add", "arithmetic", "multiply")
        self.has_fills = True
        if fill == -1e4:  # Added to that, a score keeps three decimals.
            self.spelling.tolerance = 4e-3
        if how == "add" or (fill == -np.inf and how in ("arithmetic", "multiply")):
            return scores + jnp.where(mask, 0, fill)
        if how in ("arithmetic", "multiply"):
            ones = mask.astype(np.float32)
            return (scores * ones if how == "multiply" else scores) - (1 - ones) * -fill
        return jnp.where(mask, scores, fill) if how == "where" else jnp.where(~mask, fill, scores)

    def change(self, scores, step):
        match step:
            case "scale":
                return scores / jnp.sqrt(self.sizes["d"]) if self.pick(0, 1) else self.pick(0.3, 0.7) * scores
            case "cap":
                return jnp.tanh(scores / 4) * 4
            case "temperature":
                return scores * self.learned(jnp.tanh(self.arrays["temperature"]))
            case "per head":
                return scores * self.learned(jax.nn.sigmoid(self.aligned(self.arrays["heads"], "n")))
            case "function":
                return jnp.where(scores > 0, scores, scores / 4)
            case "reshape":
                flat = scores.reshape(math.prod(scores.shape[:2]), *scores.shape[2:])
                return (flat * 0.5).reshape(scores.shape)
            case "floor":
                return jnp.maximum(scores, self.pick(-1e30, -2e4, -1.0))
        return scores + self.bias(self.pick(*BIASES))

    def learned(self, factor):
        """The gradient of a factor of -1e9 is rounding noise."""
        return lax.stop_gradient(factor) if self.has_fills else factor

    def bias(self, kind):
        distance, arrays = self.index("s") - self.index("t"), self.arrays
        match kind:
            case "alibi":
                return -abs(distance) * self.aligned(arrays["heads"], "n") / 8
            case "table":
                distance = jnp.arange(self.sizes["s"]) - jnp.arange(self.sizes["t"])[:, None]
                return self.aligned(jnp.take(arrays["table"], jnp.clip(distance, -3, 3) + 3, axis=0), "tsn")
            case "pairs":
                return jnp.asarray(arrays["kinds"])[self.integers("bt", 3), self.integers("bs", 3)]
            case "product":
                return self.aligned(arrays["pairs"] @ arrays["weights"], "tsn") / 4
            case "padding":  # An additive mask that only the running program knows.
                self.has_fills = True
                return self.aligned(
                    jnp.asarray(np.where(self.rng.random(self.spelling.shape("bs")) < 0.5, 0, -1e9)), "bs"
                )
        return self.aligned(arrays[kind], {"dense": "nts", "keys": "bs", "queries": "at"}[kind])

    def softmax(self, scores, kind):
        axis = self.axes.index("s")
        match kind:
            case "jax":
                return jax.nn.softmax(scores, axis)
            case "where":
                return jax.nn.softmax(scores, axis, where=self.mask("causal"))
            case "log":
                return jnp.exp(jax.nn.log_softmax(scores, axis))
            case "logsumexp" if not self.has_fills:  # Beside -1e9, the logarithm of the sum is rounded away.
                return jnp.exp(scores - jax.nn.logsumexp(scores, axis, keepdims=True))
        weights = jnp.exp(scores if kind == "unshifted" else scores - scores.max(axis, keepdims=True))
        if kind == "gated" and not self.has_fills:
            weights *= self.mask("causal")
        total = jnp.expand_dims(weights.sum(axis), axis)
        return weights * (1 / total) if kind == "reciprocal" else weights / total

    def with_sinks(self, scores, kind):
        axis, keys, sinks = self.axes.index("s"), self.sizes["s"], self.aligned(self.arrays["heads"], "n")
        if kind == "written":
            shift = jnp.maximum(scores.max(axis, keepdims=True), sinks)
            weights = jnp.exp(scores - shift)
            return weights / (weights.sum(axis, keepdims=True) + jnp.exp(sinks - shift))
        column = jnp.broadcast_to(sinks, (*scores.shape[:axis], 1, *scores.shape[axis + 1 :]))
        if kind == "pad":
            row = jnp.pad(scores, [(0, int(at == axis)) for at in range(scores.ndim)])
        else:
            row = jnp.concatenate([scores, column][:: 1 if kind == "last" else -1], axis)
        first = int(kind == "first")
        return lax.slice_in_dim(jax.nn.softmax(row, axis), first, first + keys, axis=axis)

    def after(self, weights):
        match self.pick("nothing", "nothing", "same mask", "head mask", "query mask", "constant"):
            case "same mask" if self.masks:
                self.spelling.choices.append("may stay")  # Unless the fills hide the keys, the masks do not cancel.
                for mask in self.masks:
                    weights = jnp.where(mask, weights, 0)
            case "head mask":
                weights *= self.aligned(self.arrays["heads"], "n")
            case "query mask":
                weights = jnp.where(self.integers("bt", 3) > 0, weights, 0)
            case "constant":
                weights /= 3
        return weights

    def look_alike(self, scores):
        kind, axis = self.spelling.look_alike, self.axes.index("s")
        weights, exponentials = jax.nn.softmax(scores, axis), jnp.exp(scores - scores.max(axis, keepdims=True))
        match kind:
            case "over queries" | "over heads":
                weights = jax.nn.softmax(scores, self.axes.index("t" if kind == "over queries" else "n"))
            case "other mask":
                weights = jnp.where(self.integers("bts", 2) > 0, weights, 0)
            case "used twice":
                return self.output(weights) + jnp.square(weights).sum()
            case "returned":
                return self.output(weights), weights
            case "squared":
                weights *= weights
            case "other sum":
                weights = exponentials / jnp.square(exponentials).sum(axis, keepdims=True)
            case "stop_gradient":
                weights = exponentials / lax.stop_gradient(exponentials.sum(axis, keepdims=True))
            case "per key":
                weights *= self.aligned(self.arrays["keys"], "bs")
            case "epsilon":
                weights = exponentials / (exponentials.sum(axis, keepdims=True) + 0.5)
            case "transposed":
                weights = weights.swapaxes(axis, self.axes.index("t"))
            case "rows normalised":
                squashed = jnp.tanh(scores)
                weights = jax.nn.softmax(squashed / (1 + jnp.square(squashed).sum(axis, keepdims=True)), axis)
            case "scores twice":
                weights = jax.nn.softmax(scores + jnp.tanh(scores).swapaxes(axis, self.axes.index("t")), axis)
        return self.output(weights)
