"""What the commands share: the flags that describe a call, and errors without a traceback."""

import argparse
import contextlib
import dataclasses
import pkgutil
from collections.abc import Callable, Iterator

import jax

from jax_attn._backends.cuda.gpus import capability_of
from jax_attn._problem import Layout
from jax_attn._tools.bench.case import DTYPES
from jax_attn._tools.cli.calls import OPTIONS, SampleCall, SparseCall, reasons_in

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


@contextlib.contextmanager
def command_errors(*also: type[Exception]) -> Iterator[None]:
    """Turns a refused or oversized call, and errors of the types in `also`, into CommandError."""
    try:
        yield
    except OverflowError:
        remedy = "Pass a smaller --batch, --query-length or --key-length."
        raise CommandError(f"the call's options need sizes below 2**31. {remedy}") from None
    except NotImplementedError as refusal:
        raise CommandError(reasons_in(refusal)) from None
    except also as error:
        raise CommandError("\n".join([str(error), *getattr(error, "__notes__", ())])) from None


def flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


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


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"needs a positive integer, got {text!r}")
    return int(text)


def architecture(text: str) -> str:
    try:
        capability_of(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def importable_function(text: str) -> Callable[..., object]:
    try:
        return pkgutil.resolve_name(text)
    except (ImportError, AttributeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"needs a function as MODULE:NAME, such as model:my_mask; {error}") from None


def add_call_flags(parser: argparse.ArgumentParser) -> None:
    sizes = parser.add_argument_group("sizes of the call")
    for name, meaning in _SIZES.items():
        default = getattr(SampleCall, name)
        text = f"{meaning} (default: {default})" if default else meaning
        sizes.add_argument(flag_name(name), type=positive_integer, default=default, metavar="INT", help=text)
    sizes.add_argument("--dtype", choices=DTYPES, default=SampleCall.dtype, help="(default: %(default)s)")
    options = parser.add_argument_group("options of the call")
    options.add_argument(
        "--precision", choices=("default", "high", "highest"), help="with this jax.default_matmul_precision"
    )
    for name, option in OPTIONS.items():
        options.add_argument(f"--{name}", dest="options", action="append_const", const=name, help=f"with {option.help}")
    for name in ("score_mod", "mask_mod"):
        text = f"with your own {name}, which is imported"
        options.add_argument(flag_name(name), type=importable_function, metavar="MODULE:NAME", help=text)
    layouts = options.add_mutually_exclusive_group()
    for layout in (Layout.TIME_MAJOR, Layout.HEADS_FIRST):
        name = layout.name.lower()
        layouts.add_argument(flag_name(name), dest="layout", action="store_const", const=layout, help=f"with {name}")
    lists = parser.add_argument_group("sparse attention")
    lists.add_argument(
        "--indices", type=positive_integer, metavar="INT", help="call sparse_attention, with lists of so many entries"
    )
    lists.add_argument("--block-size", type=positive_integer, metavar="INT", help="the keys in an entry (default: 1)")
    lists.add_argument("--latent", action="store_true", help="take the values from the keys, as in MLA")
    lists.add_argument("--return-weights", action="store_true", help="with return_weights")
    parser.set_defaults(options=[], layout=SampleCall.layout)


def call_from(flags: argparse.Namespace) -> SampleCall:
    if flags.heads % (flags.key_heads or 1):
        raise CommandError(f"--heads must be a multiple of --key-heads, got {flags.heads} and {flags.key_heads}.")
    if {"positions", "offset"} <= set(flags.options):
        raise CommandError("--positions and --offset both place the queries. Pass one of them.")
    for name, sample in (("score_mod", "relative-bias"), ("mask_mod", "prefix-mask")):
        if getattr(flags, name) and sample in flags.options:
            raise CommandError(f"--{sample} and {flag_name(name)} both give a {name}. Pass one of them.")
    fields = {field.name: getattr(flags, field.name) for field in dataclasses.fields(SampleCall)}
    fields["options"] = tuple(flags.options)
    of_lists = {name: given for name in ("block_size", "latent", "return_weights") if (given := getattr(flags, name))}
    if flags.indices:
        return _checked(SparseCall(**fields, **of_lists, indices=flags.indices))
    if of_lists:
        raise CommandError(f"{flag_name(min(of_lists))} is for sparse attention. Pass --indices too.")
    return SampleCall(**fields)


def _checked(call: SparseCall) -> SparseCall:
    """`sparse_attention` takes only some of the options, and says which."""
    with command_errors(TypeError, ValueError):
        jax.eval_shape(lambda: call.prepare().arrays)
    return call
