"""What several commands share: the flags that describe a call, and how to refuse."""

import argparse
import dataclasses
import pkgutil
from collections.abc import Callable
from typing import Any

import jax

from jax_attn._backends.cuda.gpus import capability_of
from jax_attn._tools.bench.case import DTYPES
from jax_attn._tools.cli.calls import OPTIONS, SampleCall

TOO_LARGE = "the call's options need sizes below 2**31. Pass a smaller --batch, --query-length or --key-length."

_SIZES = {
    "head_dim": "D",
    "value_head_dim": "Dv (default: D)",
    "batch": "B",
    "query_length": "T; a few queries get the decode kernels",
    "key_length": "S (default: T)",
    "heads": "N",
    "key_heads": "K (default: N)",
}


class CommandError(Exception):
    """Ends a command with a message and no traceback."""


def start_jax() -> None:
    """Raises CommandError if JAX cannot start on the platforms that it was told to use."""
    try:
        jax.local_devices()
    except (RuntimeError, AssertionError) as error:  # The second is for JAX_PLATFORMS=cuda with no GPU in sight.
        platforms = jax.config.jax_platforms or "this machine"  # type: ignore[attr-defined]
        raise CommandError(
            f"JAX cannot start on {platforms}: {str(error) or 'it finds no such device'}. "
            "Unset JAX_PLATFORMS, or set it to cpu."
        ) from None


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"needs a positive integer, got {text!r}")
    return int(text)


def architecture(text: str) -> str:
    try:
        capability_of(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def function(text: str) -> Callable[..., Any]:
    try:
        return pkgutil.resolve_name(text)
    except (ImportError, AttributeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"needs a function as MODULE:NAME, such as model:my_mask; {error}") from None


def add_call(parser: argparse.ArgumentParser) -> None:
    sizes = parser.add_argument_group("sizes of the call")
    for name, meaning in _SIZES.items():
        default = getattr(SampleCall, name)
        text = f"{meaning} (default: {default})" if default else meaning
        sizes.add_argument(f"--{name.replace('_', '-')}", type=positive, default=default, metavar="INT", help=text)
    sizes.add_argument("--dtype", choices=DTYPES, default=SampleCall.dtype, help="(default: %(default)s)")
    options = parser.add_argument_group("options of the call")
    for name, option in OPTIONS.items():
        options.add_argument(f"--{name}", dest="options", action="append_const", const=name, help=f"with {option.help}")
    for name in ("score_mod", "mask_mod"):
        text = f"with your own {name}, which is imported"
        options.add_argument(f"--{name.replace('_', '-')}", type=function, metavar="MODULE:NAME", help=text)
    parser.set_defaults(options=[])


def call_from(flags: argparse.Namespace) -> SampleCall:
    if flags.heads % (flags.key_heads or 1):
        raise CommandError(f"--heads must be a multiple of --key-heads, got {flags.heads} and {flags.key_heads}.")
    if {"positions", "offset"} <= set(flags.options):
        raise CommandError("--positions and --offset both place the queries. Pass one of them.")
    for name, sample in (("score_mod", "relative-bias"), ("mask_mod", "prefix-mask")):
        if getattr(flags, name) and sample in flags.options:
            raise CommandError(f"--{sample} and --{name.replace('_', '-')} both give a {name}. Pass one of them.")
    fields = {field.name: getattr(flags, field.name) for field in dataclasses.fields(SampleCall)}
    return dataclasses.replace(SampleCall(**fields), options=tuple(flags.options))
