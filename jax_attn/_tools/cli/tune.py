"""Check and time the candidates for one call on this machine, and store the winners for later compiles."""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jax_attn._api.attention import dot_product_attention
from jax_attn._backends.cuda.sm90_tiles import TABLE, Choices
from jax_attn._tools.cli import flags as shared
from jax_attn._tools.cli.calls import SampleCall, reasons_in
from jax_attn._tools.tuner.trials import attempts_at, winners_of
from jax_attn._tools.tuner.tune import calls_in, table_of, tune

_ROWS = {"/".join(map(str, dims)): dims for dims in TABLE}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--forward-only", action="store_true", help="leave out the backward pass")
    parser.add_argument(
        "--defaults",
        nargs="*",
        choices=_ROWS,
        metavar="D/Dv",
        help="store nothing, and print the table of Hopper's default tiles with these rows measured (default: all)",
    )
    shared.add_call(parser)


def run(flags: argparse.Namespace) -> int:
    call = shared.call_from(flags)
    if flags.defaults is not None and (call.options or flags.forward_only):
        raise shared.CommandError("--defaults measures plain and causal calls, in both passes. Pass only their sizes.")
    shared.start_jax()
    try:
        if flags.defaults is None:
            tune(_program(call, flags.forward_only))
        else:
            _print_defaults(call, [_ROWS[name] for name in flags.defaults or _ROWS])
    except OverflowError:
        raise shared.CommandError(shared.TOO_LARGE) from None
    except NotImplementedError as error:
        raise shared.CommandError(reasons_in(error)) from None
    except (ValueError, RuntimeError) as error:
        raise shared.CommandError(str(error)) from None
    return 0


def _program(call: SampleCall, forward_only: bool, **more: Any) -> Callable[[], Any]:
    def program() -> Any:
        arguments = call.arguments() | more

        def attend(query: jax.Array) -> jax.Array:
            given: dict[str, Any] = arguments | {"query": query}
            return jax.tree.leaves(dot_product_attention(**given))[0]

        if forward_only:
            return attend(arguments["query"])
        output, pull_back = jax.vjp(attend, arguments["query"])
        return pull_back(output)

    return program


def _print_defaults(sizes: SampleCall, rows: list[tuple[int, int]]) -> None:
    """Every row keeps the width of the call: its heads times their dim."""
    table = dict(TABLE)
    for dims in rows:
        heads = max(1, sizes.heads * sizes.head_dim // dims[0])
        plain = dataclasses.replace(sizes, heads=heads, key_heads=None, head_dim=dims[0], value_head_dim=dims[1])
        causal = _fastest(dataclasses.replace(plain, options=("causal",)), forward_only=False)
        found = causal | {"unmasked_forward": _fastest(plain, forward_only=True).get("forward")}
        for column, settings in found.items():
            if settings:
                choice = getattr(table[dims], column)
                table[dims] = table[dims]._replace(**{column: choice._make(settings[name] for name in choice._fields)})

    print("TABLE = {")
    for dims, row in table.items():
        print(
            f"    {dims}: {Choices.__name__}({', '.join(f'{type(choice).__name__}{tuple(choice)}' for choice in row)}),"
        )
    print("}")


def _fastest(sample: SampleCall, forward_only: bool) -> dict[str, Any]:
    """The winning settings of each pass."""
    (use,) = calls_in(_program(sample, forward_only, implementation="cuda_sm90"))
    attempts = attempts_at(use)
    winners = winners_of(use.call, attempts)
    print(sample, table_of(attempts, winners), sep="\n", end="\n\n", flush=True)
    return {winner.pass_.name: dict(winner.candidate.settings) for winner in winners}
