"""Loads a published Llama-style model into `jax_attn.nnx` and streams its replies.

    pip install '.[generate]'
    python examples/generate.py "Why is the sky blue?" "Name three rivers."

The prompts, of any lengths, are answered in one batch. The first run downloads 270 MB from Hugging Face.
"""

import argparse
import functools
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.flax
from flax import nnx
from huggingface_hub import hf_hub_download
from jax import Array
from jax.typing import DTypeLike
from jinja2 import Template
from jinja2.sandbox import SandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import jax_attn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
Config = dict[str, Any]

# What the classes below take for granted, and the published name of each of our modules.
ASSUMED = {"model_type": "llama", "hidden_act": "silu", "rope_scaling": None, "tie_word_embeddings": True}
PUBLISHED = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "o_proj"}


class MLP(nnx.Module):
    def __init__(self, features: int, hidden: int, **settings: Any) -> None:
        self.gate_proj = nnx.Linear(features, hidden, use_bias=False, **settings)
        self.up_proj = nnx.Linear(features, hidden, use_bias=False, **settings)
        self.down_proj = nnx.Linear(hidden, features, use_bias=False, **settings)

    def __call__(self, x: Array) -> Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    def __init__(self, config: Config, **settings: Any) -> None:
        features = config["hidden_size"]
        self.input_layernorm = nnx.RMSNorm(features, epsilon=config["rms_norm_eps"], **settings)
        self.self_attn = jax_attn.nnx.MultiHeadAttention(
            config["num_attention_heads"],
            features,
            num_kv_heads=config["num_key_value_heads"],
            rope_theta=config["rope_theta"],
            use_bias=False,
            **settings,
        )
        self.post_attention_layernorm = nnx.RMSNorm(features, epsilon=config["rms_norm_eps"], **settings)
        self.mlp = MLP(features, config["intermediate_size"], **settings)

    def __call__(self, x: Array, **options: Any) -> Array:
        x += self.self_attn(self.input_layernorm(x), is_causal=True, **options)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nnx.Module):
    def __init__(self, config: Config, **settings: Any) -> None:
        self.embed_tokens = nnx.Embed(config["vocab_size"], config["hidden_size"], **settings)
        self.layers = nnx.List(Block(config, **settings) for _ in range(config["num_hidden_layers"]))
        self.norm = nnx.RMSNorm(config["hidden_size"], epsilon=config["rms_norm_eps"], **settings)

    def __call__(self, tokens: Array, **options: Any) -> Array:
        """The final states. `embed_tokens.attend` turns them into logits."""
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x, **options)
        return self.norm(x)


def download(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    (folder,) = {Path(hf_hub_download(name, file)).parent for file in FILES}
    return folder


def load(folder: Path, dtype: DTypeLike = jnp.float32) -> Llama:
    config = json.loads((folder / "config.json").read_text())
    if unlike := {name: config.get(name) for name, value in ASSUMED.items() if config.get(name) != value}:
        sys.exit(f"This example loads models with {ASSUMED}, and this one has {unlike}.")
    weights = safetensors.flax.load_file(folder / "model.safetensors")
    model = nnx.eval_shape(lambda: Llama(config, param_dtype=dtype, rngs=nnx.Rngs(0)))
    for (*modules, kind), parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        weight = weights.pop(".".join(["model", *(PUBLISHED.get(name, str(name)) for name in modules), "weight"]))
        # PyTorch stores a projection as [outputs, inputs], with the heads flattened.
        parameter.set_value((weight.T if kind == "kernel" else weight).reshape(parameter.shape).astype(dtype))
    if weights:
        sys.exit(f"This example has no place for the weights {sorted(weights)}.")
    return model


class Chat(NamedTuple):
    model: Llama
    tokenizer: Tokenizer
    template: Template
    end: int  # The token that ends a reply.

    def prompt(self, question: str | None, system: str | None = None) -> list[int]:
        messages = [
            {"role": role, "content": x} for role, x in (("system", system), ("user", question)) if x is not None
        ]
        text = self.template.render(messages=messages, add_generation_prompt=question is not None)
        return self.tokenizer.encode(text, add_special_tokens=False).ids


def open_chat(parser: argparse.ArgumentParser, name: str, dtype: DTypeLike) -> Chat:
    try:
        folder = download(name)
        model = load(folder, dtype)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        template = SandboxedEnvironment().from_string(settings["chat_template"])
        return Chat(model, tokenizer, template, tokenizer.token_to_id(settings["eos_token"]))
    except Exception as error:  # `tokenizers` raises this very class.
        parser.error(
            f"--model {name} cannot be loaded ({type(error).__name__}: {error}). "
            f"Name a chat model like {MODEL}, or a folder that holds its {', '.join(FILES)}."
        )


def generate(model: Llama, prompts: list[list[int]], count: int) -> Iterator[np.ndarray]:
    """Yields `count` times the likeliest next token of each prompt."""
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    tokens = np.array([prompt + [0] * (lengths.max() - len(prompt)) for prompt in prompts], np.int32)
    for layer in model.layers:
        layer.self_attn.init_cache((len(prompts), tokens.shape[1] + count, model.embed_tokens.features))
    graph, cache, parameters = nnx.split(model, nnx.Cache, nnx.Param)

    @functools.partial(jax.jit, donate_argnames="cache")  # Donated, the cache is updated in place.
    def step(parameters: nnx.State, cache: nnx.State, tokens: Array, lengths: Array) -> tuple[Array, nnx.State]:
        model = nnx.merge(graph, cache, parameters)
        last = model(tokens, query_seq_lengths=lengths, decode=True)[jnp.arange(len(tokens)), lengths - 1]
        return model.embed_tokens.attend(last).argmax(axis=-1, keepdims=True), nnx.state(model, nnx.Cache)

    for _ in range(count):  # The first step takes the whole prompts, and each later one a single token.
        tokens, cache = step(parameters, cache, tokens, lengths)
        lengths = np.ones_like(lengths)
        yield np.asarray(tokens)[:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=["Why is the sky blue?"])
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--max-tokens", type=int, default=128, help="of each reply")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    if args.max_tokens < 1:
        parser.error(f"--max-tokens must be at least 1, got {args.max_tokens}")

    chat = open_chat(parser, args.model, jnp.dtype(args.dtype))
    model, tokenizer, _, end = chat
    prompts = [chat.prompt(text) for text in args.prompts]

    print(f"> {args.prompts[0]}", flush=True)
    stream, steps, times = DecodeStream(skip_special_tokens=True), [], []
    finished = np.zeros(len(prompts), bool)
    for tokens in generate(model, prompts, args.max_tokens):
        finished |= tokens == end
        steps.append(np.where(finished, end, tokens).tolist())
        times.append(time.perf_counter())
        print(stream.step(tokenizer, steps[-1][0]) or "", end="", flush=True)
        if finished.all():
            break
    for n, prompt in enumerate(args.prompts[1:], 1):
        print(f"\n\n> {prompt}\n{tokenizer.decode([tokens[n] for tokens in steps])}", end="")
    print()
    if len(times) > 2:  # The first two steps compile.
        print(f"[{(len(times) - 2) / (times[-1] - times[1]):.1f} steps per second]", file=sys.stderr)


if __name__ == "__main__":
    main()
