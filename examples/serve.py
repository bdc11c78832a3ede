"""Serves a chat model to many requests at once: continuous batching over one pool of pages.

    pip install '.[generate]'
    python examples/serve.py --int8

Each step is one ragged call. It holds the next token of every reply that is under way, and chunks of new prompts. The
pages of the system prompt are computed once and shared. The model is that of generate.py.
"""

import argparse
import collections
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from generate import MODEL, Llama, open_chat
from jax import Array

import jax_attn

SYSTEM = "You are a patient teacher. Answer in plain words that a child can follow, and keep every answer short."
QUESTIONS = [
    "Why is the sky blue?",
    "Name three rivers in Europe, and say where each one ends.",
    "What is a prime number?",
    "My friend says that bats are blind, and that they are a kind of bird because they can fly. Is she right?",
    "How do bees make honey?",
    "What is the capital of Japan?",
    "Why do we have seasons?",
    "Tell me a riddle.",
]
PAGE_SIZE = 16


@functools.partial(jax.jit, static_argnums=0, donate_argnames="pool")  # Donated, the pool is updated in place.
def step(graph: Any, parameters: Any, pool: dict[str, Array], tokens: Array, positions: Array, **places: Array) -> Any:
    """Each sequence's likeliest next token, and the pool."""
    model, pool = nnx.merge(graph, parameters), dict(pool)
    x = model.embed_tokens(tokens)
    for layer, block in enumerate(model.layers):
        heads, normed = block.self_attn, block.input_layernorm(x)
        query, key = (
            jax_attn.apply_rope(project(normed), positions, theta=heads.rope_theta)
            for project in (heads.query, heads.key)
        )
        for name, new in (("key", key), ("value", heads.value(normed))):
            pages, scales = f"{name}_pages", f"{name}_scales"
            written = jax_attn.append_to_pages(pool[pages], new, scales=pool.get(scales), layer=layer, **places)
            pool |= dict(zip((pages, scales), jax.tree.leaves(written), strict=False))
        x += heads.out(jax_attn.paged_attention(query, **pool, layer=layer, **places))
        x += block.mlp(block.post_attention_layernorm(x))
    last = model.norm(x[places["query_starts"][1:] - 1])
    return model.embed_tokens.attend(last).argmax(axis=-1), pool


@dataclass(eq=False)
class Request:
    prompt: list[int]
    most: int  # Tokens of the reply.
    reply: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # Tokens.

    @property
    def pending(self) -> list[int]:
        return (self.prompt + self.reply)[self.cached :]

    @property
    def pages_at_most(self) -> int:
        return -(-(len(self.prompt) + self.most) // PAGE_SIZE)


class Server:
    def __init__(self, model: Llama, end: int, pages: int, batch: int, chunk: int, int8: bool) -> None:
        self.end, self.batch, self.chunk = end, batch, max(chunk, batch)
        self.graph, self.parameters = nnx.split(model)
        heads = model.layers[0].self_attn
        shape = (len(model.layers), pages, PAGE_SIZE, heads.num_kv_heads, heads.head_dim)
        self.pool = {name: jnp.zeros(shape, np.int8 if int8 else np.float32) for name in ("key_pages", "value_pages")}
        self.pool |= {name: jnp.zeros(shape[:-1]) for name in ("key_scales", "value_scales") if int8}
        self.size, self.free, self.shared = pages, list(range(pages)), Request([], 0)
        self.history: list[tuple[int, int, float, float]] = []  # Of each step: rows, tokens, seconds, the pool's use.

    def share(self, prefix: list[int]) -> None:
        """Caches the whole pages of what every prompt begins with."""
        self.shared = Request(prefix[: len(prefix) // PAGE_SIZE * PAGE_SIZE], 0)
        while self.shared.cached < len(self.shared.prompt):
            self._step([self.shared])

    def serve(self, requests: list[Request]) -> Iterator[Request]:
        """Yields each when its reply is whole. One is let in when the pool is sure to have room for it."""
        waiting, running, kept = collections.deque(requests), [], len(self.shared.pages)
        while waiting or running:
            promised = sum(each.pages_at_most - len(each.pages) for each in running)
            if waiting and len(running) < self.batch and promised + waiting[0].pages_at_most - kept <= len(self.free):
                running.append(waiting.popleft())
                running[-1].pages, running[-1].cached = list(self.shared.pages), self.shared.cached
                continue
            self._step(running)
            for done in [each for each in running if len(each.reply) == each.most or each.reply[-1:] == [self.end]]:
                running.remove(done)
                self.free += done.pages[kept:]
                yield done

    def _step(self, running: list[Request]) -> None:
        tokens, positions, starts = [], [], [0]
        table, lengths = np.full((self.batch, self.size), -1, np.int32), np.zeros(self.batch, np.int32)
        for row, request in enumerate(running):
            taken = request.pending[: self.chunk - len(tokens) - (len(running) - 1 - row)]  # Each gets at least one.
            tokens += taken
            positions += range(request.cached, request.cached + len(taken))
            starts.append(len(tokens))
            request.cached += len(taken)
            while len(request.pages) * PAGE_SIZE < request.cached:
                request.pages.append(self.free.pop())
            table[row, : len(request.pages)], lengths[row] = request.pages, request.cached

        rows, began = self.batch if len(tokens) <= self.batch else self.chunk, time.perf_counter()  # Two programs.
        padded = (np.pad(np.int32(x), (0, rows - len(x))) for x in (tokens, positions))
        places = {"page_table": table, "key_value_seq_lengths": lengths}
        places["query_starts"] = np.pad(np.int32(starts), (0, self.batch - len(running)), mode="edge")
        likeliest, self.pool = step(self.graph, self.parameters, self.pool, *padded, **places)
        for request, token in zip(running, likeliest.tolist(), strict=False):
            request.reply += [token] * (not request.pending)
        self.history.append((rows, len(tokens), time.perf_counter() - began, 1 - len(self.free) / self.size))

    def report(self) -> str:
        compiling = {rows: at for at, (rows, *_) in reversed(list(enumerate(self.history)))}.values()
        _, tokens, seconds, use = np.delete(self.history, list(compiling), axis=0).T
        if not len(tokens):
            return "Too few steps to time."
        return (
            f"{tokens.sum() / seconds.sum():.0f} tokens a second, prompts included, in {len(self.history)} steps. "
            f"The pool was {use.mean():.0%} full on average, and {use.max():.0%} at most."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--int8", action="store_true", help="quantise the cache")
    sizes = {
        "max-tokens": (48, "of each reply"),
        "pages": (24, f"in the pool, of {PAGE_SIZE} tokens each"),
        "batch": (4, "requests at a time"),
        "chunk": (32, "tokens in a step"),
    }
    for name, (default, text) in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{text} (default: %(default)s)")
    args = parser.parse_args()
    for name in sizes:
        if (size := getattr(args, name.replace("-", "_"))) < 1:
            parser.error(f"--{name} must be at least 1, got {size}")

    chat = open_chat(parser, args.model, np.float32)
    requests = [Request(chat.prompt(question, SYSTEM), args.max_tokens) for question in args.questions]
    if (needed := max(each.pages_at_most for each in requests)) > args.pages:
        parser.error(f"--pages must be at least {needed} for the longest request, got {args.pages}")
    server = Server(chat.model, chat.end, args.pages, args.batch, args.chunk, args.int8)
    server.share(chat.prompt(None, SYSTEM))
    questions = dict(zip(requests, args.questions, strict=True))
    for request in server.serve(requests):
        print(f"> {questions[request]}\n{chat.tokenizer.decode(request.reply)}\n", flush=True)
    print(server.report())


if __name__ == "__main__":
    main()
