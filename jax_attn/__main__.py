"""Fused attention for JAX and Flax: diagnose an installation, compile its CUDA kernels, time it, or tune it."""

import argparse
import sys
from collections.abc import Sequence

from jax_attn._tools.cli import bench, check, compile, info, tune
from jax_attn._tools.cli.flags import CommandError


def _main(arguments: Sequence[str] | None = None) -> int:
    # An abbreviation that works today would stop working when a flag is added.
    parser = argparse.ArgumentParser(prog="python -m jax_attn", description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(required=True, dest="command")
    for module in (info, check, compile, bench, tune):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    flags = parser.parse_args(arguments)
    try:
        return flags.run(flags)
    except (CommandError, OSError) as error:
        parser.exit(2, f"{parser.prog} {flags.command}: error: {error}\n")


if __name__ == "__main__":
    sys.exit(_main())
