"""Check and time the candidates for one call on this machine, and store the winners for later compiles."""

import argparse
import dataclasses
from collections.abc import Callable, Mapping

import jax

from jax_attn._backends.cuda.sm90_tiles import TABLE
from jax_attn._nn.attention_fn import matmul_precision
from jax_attn._tools.cli import flags as shared
from jax_attn._tools.cli.calls import SampleCall, SparseCall
from jax_attn._tools.tuner.trials import attempts_at, winners_of
from jax_attn._tools.tuner.tune import calls_in, table_of, tune

_HEAD_DIMS = {"/".join(map(str, dims)): dims for dims in TABLE}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--forward-only", action="store_true", help="leave out the backward pass")
    parser.add_argument(
        "--defaults",
        nargs="*",
        choices=_HEAD_DIMS,
        metavar="D/Dv",
        help="store nothing, and print the table of Hopper's default tiles with these rows measured (default: all)",
    )
    shared.add_call_flags(parser)


def run(flags: argparse.Namespace) -> int:
    call = shared.call_from(flags)
    is_plain = not (call.options or isinstance(call, SparseCall)) and call.layout is SampleCall.layout
    if flags.defaults is not None and (flags.forward_only or not is_plain):
        raise shared.CommandError("--defaults measures plain and causal calls, in both passes. Pass only their sizes.")
    shared.start_jax()
    with shared.command_errors(ValueError, RuntimeError), matmul_precision(call.precision):
        if flags.defaults is None:
            tune(_program(call, flags.forward_only))
        else:
            _print_defaults(call, [_HEAD_DIMS[name] for name in flags.defaults or _HEAD_DIMS])
    return 0


def _program(call: SampleCall, forward_only: bool, **more: object) -> Callable[[], object]:
    def program() -> object:
        arguments = {**call.arguments(), **more}

        def attention(query: jax.Array) -> jax.Array:
            return jax.tree.leaves(call.function(**{**arguments, "query": query}))[0]

        if forward_only:
            return attention(arguments["query"])
        output, pull_back = jax.vjp(attention, arguments["query"])
        return pull_back(output)

    return program


def _print_defaults(sizes: SampleCall, rows: list[tuple[int, int]]) -> None:
    """Measures these head dims, each at the same model width (heads times head dim) as `sizes`."""
    table = dict(TABLE)
    for dims in rows:
        heads = max(1, sizes.heads * sizes.head_dim // dims[0])
        plain = dataclasses.replace(sizes, heads=heads, key_heads=None, head_dim=dims[0], value_head_dim=dims[1])
        causal = _fastest_settings(dataclasses.replace(plain, options=("causal",)), forward_only=False)
        found = causal | {"unmasked_forward": _fastest_settings(plain, forward_only=True).get("forward")}
        for column, settings in found.items():
            if settings:
                choice = getattr(table[dims], column)
                table[dims] = table[dims]._replace(**{column: choice._make(settings[name] for name in choice._fields)})

    print("TABLE = {")
    for dims, row in table.items():
        tiles = ", ".join(f"{type(choice).__name__}{tuple(choice)}" for choice in row)
        print(f"    {dims}: {type(row).__name__}({tiles}),")
    print("}")


def _fastest_settings(sample: SampleCall, forward_only: bool) -> dict[str, Mapping[str, object]]:
    """The winning settings of each pass."""
    (use,) = calls_in(_program(sample, forward_only, implementation="cuda_sm90"))
    attempts = attempts_at(use)
    winners = winners_of(use.call, attempts)
    print(sample, table_of(attempts, winners), sep="\n", end="\n\n", flush=True)
    return {winner.pass_.name: dict(winner.candidate.settings) for winner in winners}
