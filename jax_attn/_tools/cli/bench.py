"""Time jax_attn beside every peer that is installed. Exit with 1 if it is wrong, and 2 if it runs no case."""

import argparse
import contextlib
import datetime
import gc
import itertools
import math
import os
import shlex
from collections.abc import Callable, Collection
from pathlib import Path

import jax
from rich import progress
from rich.console import Console

from jax_attn._api import defaults
from jax_attn._core import choice
from jax_attn._extension import native
from jax_attn._tools import machine
from jax_attn._tools.bench import contenders, report, suites, tables
from jax_attn._tools.bench.case import DTYPES
from jax_attn._tools.bench.report import Report
from jax_attn._tools.bench.runner import Runner, default_memory_limit
from jax_attn._tools.cli.flags import CommandError, flag_name, positive_integer, start_jax

# All other flags say what to measure. The first two are set by `__main__`.
_NOT_MEASURING = ("command", "run", "brief", "json", "plot", "load")
_QUICK_SECONDS, _FULL_SECONDS = 0.15, 1.0
_LARGEST_SIZE = 2**24  # Beyond this a peer's score matrix may overflow 64 bits, and XLA then aborts the process.
_PEER_PACKAGES = ("torch", "tokamax", "openvino", "onnxruntime", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")
_REMEDIES = {
    "refused": "It refused some for the reasons under the tables: leave --implementation out, or choose other cases.",
    "out of memory": "It had too little memory for some: choose smaller cases, or raise --memory-limit.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_argument_group("what to measure")

    def add_choices(flag: str, metavar: str, choices: Collection[str], remark: str = "", nargs: str = "+") -> None:
        what.add_argument(flag, nargs=nargs, choices=choices, metavar=metavar, help=f"of {', '.join(choices)}{remark}")

    add_choices("--suites", "SUITE", suites.SUITES, f" (default: up to {suites.QUICK[-1]}, or all with --full)")
    what.add_argument("--full", action="store_true", default=None, help="more and larger cases, and more samples")
    add_choices("--dtypes", "DTYPE", DTYPES)
    what.add_argument("--lengths", nargs="+", type=_size, metavar="T", help=f"for {', '.join(suites.TAKE_LENGTHS)}")
    what.add_argument("--head-dims", nargs="+", type=_size, metavar="D", help="for the suites forward and backward")
    what.add_argument("--implementation", choices=defaults.NAMES[1:], help="of jax_attn (default: its own choice)")
    what.add_argument(
        "--instruction-set",
        choices=native.cpu.runnable_variants(),
        help="of jax_attn's CPU kernels; peers and ceilings keep theirs (default: the first)",
    )
    add_choices("--peers", "PEER", contenders.PEERS, ", or none (default: all that are present)", nargs="*")
    what.add_argument(
        "--seconds",
        type=_positive_number,
        help=f"to sample each contender on each case (default: {_QUICK_SECONDS}, or {_FULL_SECONDS} with --full)",
    )
    what.add_argument(
        "--memory-limit",
        type=_positive_number,
        metavar="GIB",
        help="a JAX program that needs more is not run (default: half the RAM, or all that JAX may take of a GPU)",
    )
    show = parser.add_argument_group("what to show")
    show.add_argument("--brief", action="store_true", help="one line a case, with the peers as ratios")
    show.add_argument("--json", type=Path, metavar="FILE", help="save the report there, after every case")
    show.add_argument("--plot", type=Path, metavar="FILE", help="draw it there, as .png, .svg or .pdf")
    show.add_argument("--load", type=Path, metavar="FILE", help="show a saved report, and measure nothing")


def run(flags: argparse.Namespace) -> int:
    _check_files(flags)
    draw = _plotter(flags.plot) if flags.plot else None
    result = _load(flags) if flags.load else _measure(flags)
    if flags.json:
        result.save(flags.json)
    if draw:
        try:
            draw(result, flags.plot)
        except RuntimeError as error:  # Some formats need a program such as TeX.
            raise CommandError(f"--plot cannot draw {flags.plot}: {error}. Name a .png, .svg or .pdf.") from None

    statuses = {row.results[report.OURS].status for row in result.rows}
    if statuses & {"wrong", "failed"}:
        return 1
    if "ok" not in statuses and not flags.load:
        remedies = " ".join(remedy for status, remedy in _REMEDIES.items() if status in statuses)
        raise CommandError(f"jax_attn ran none of the {len(result.rows)} cases. {remedies}")
    return 0


def _check_files(flags: argparse.Namespace) -> None:
    for name in _given(flags, "json", "plot"):
        if not _is_writable(path := getattr(flags, name)):
            raise CommandError(f"--{name} cannot write {path}. Name a file in a folder that exists and is writable.")
    for first, second in itertools.combinations(_given(flags, "load", "json", "plot"), 2):
        if os.path.realpath(getattr(flags, first)) == os.path.realpath(getattr(flags, second)):
            raise CommandError(f"--{first} and --{second} name the same file. Give --{second} one of its own.")


def _is_writable(path: Path) -> bool:
    if path.exists() and (path.is_dir() or not os.access(path, os.W_OK)):
        return False
    folder = Path(os.path.realpath(path)).parent
    return report.is_stream(path) or (folder.is_dir() and os.access(folder, os.W_OK))


def _positive_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"needs a positive number, got {text!r}")


def _size(text: str) -> int:
    if positive_integer(text) > _LARGEST_SIZE:
        raise argparse.ArgumentTypeError(f"needs at most {_LARGEST_SIZE}, got {text}")
    return int(text)


def _plotter(path: Path) -> Callable[[Report, Path], None]:
    try:
        from jax_attn._tools.bench import plot
    except ModuleNotFoundError as error:
        raise CommandError(f"--plot needs Matplotlib ({error}). Run `pip install matplotlib`.") from None
    if path.suffix[1:].lower() not in plot.FORMATS:
        raise CommandError(f"--plot needs a name that ends in .png, .svg or .pdf, got {path}.")
    return plot.draw


def _given(flags: argparse.Namespace, *names: str) -> list[str]:
    return [name for name in names if getattr(flags, name) is not None]


def _measuring_flags(flags: argparse.Namespace) -> list[str]:
    return [name for name in _given(flags, *vars(flags)) if name not in _NOT_MEASURING]


def _load(flags: argparse.Namespace) -> Report:
    if given := _measuring_flags(flags):
        raise CommandError(f"--load measures nothing, so it cannot go with {flag_name(given[0])}.")
    try:
        result = report.load(flags.load)
    except OSError as error:
        reason = f"--load cannot read {flags.load}: {error.strerror}."
        raise CommandError(f"{reason} Name a file that `bench --json` wrote.") from None
    except ValueError as error:
        raise CommandError(str(error)) from None
    print(tables.full_text(result, flags.brief))
    return result


def _measure(flags: argparse.Namespace) -> Report:
    names = list(dict.fromkeys(flags.suites or (suites.SUITES if flags.full else suites.QUICK)))
    for flag, takers in (("lengths", suites.TAKE_LENGTHS), ("head_dims", ("forward", "backward"))):
        if _given(flags, flag) and not set(takers) & set(names):
            listed = f"{', '.join(takers[:-1])} and {takers[-1]}"
            raise CommandError(f"{flag_name(flag)} sets the cases of {listed}. Add one of them to --suites.")
    runner = _make_runner(flags, wants_mesh="training" in names)
    result = runner.report
    chosen = {name: tuple(dict.fromkeys(getattr(flags, name) or ())) for name in ("dtypes", "lengths", "head_dims")}
    on_cpu = result.platform == "cpu"
    setup = suites.Setup(on_cpu, bool(flags.full), machine.cores(), jax.local_device_count(), **chosen)
    plan = {name: suites.groups_of(name, setup) for name in names}
    print(tables.heading(result), flush=True)

    columns = (progress.TextColumn("{task.description}"), progress.BarColumn(), progress.MofNCompleteColumn())
    console, done = Console(stderr=True), 0
    for name, groups in plan.items():
        # The bar is removed before a table is printed, so that stderr and stdout do not mix on a terminal.
        with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task(name, total=sum(map(len, plan.values())))
            for group in groups:
                bar.update(task, description=" ".join(group.cases[0].words()), completed=done, refresh=True)
                runner.measure(name, group)
                gc.collect()  # A refusal's exception keeps its case's arrays alive in a reference cycle.
                done += 1
                if flags.json:
                    result.save(flags.json)
        print(f"\n{tables.suite_table(result, name, flags.brief)}", flush=True)
    print(f"\n{tables.summary(result)}")
    return result


def _make_runner(flags: argparse.Namespace, wants_mesh: bool) -> Runner:
    """Starts JAX, and finds the peers."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the GPU too.
    if wants_mesh and jax.config.jax_num_cpu_devices < 0:  # type: ignore[attr-defined]
        # With more devices than cores, XLA's pool would have more threads than cores in every suite.
        jax.config.update("jax_num_cpu_devices", 4 if machine.cores() >= 4 else 2)
    start_jax()
    platform, *others = machine.devices()
    if (needed := choice.platform_of(flags.implementation)) not in (None, platform):
        remedy = (
            f"Set JAX_PLATFORMS={needed}."
            if needed in (*others, "cpu")
            else "Leave the flag out, or run `python -m jax_attn info` to see why JAX has no GPU."
        )
        raise CommandError(
            f"--implementation {flags.implementation} cannot run on {platform}, which is JAX's default device. {remedy}"
        )
    if flags.instruction_set and (platform != "cpu" or flags.implementation not in (None, "cpu")):
        raise CommandError(
            "--instruction-set is for the CPU kernels. Set JAX_PLATFORMS=cpu, and leave --implementation out."
        )
    native.cpu.prefer_variant(flags.instruction_set or "")
    lineup = contenders.find(platform, flags.implementation, flags.peers)
    if flags.peers and lineup.absent:
        name, reason = next(iter(lineup.absent.items()))
        raise CommandError(f"--peers names {name}, which cannot take part: {reason}. Leave it out.")

    words = ["python", "-m", "jax_attn", "bench"]
    for name in _measuring_flags(flags):
        value = getattr(flags, name)
        words += [flag_name(name), *map(str, value if isinstance(value, list) else [] if value is True else [value])]
    result = Report(
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        command=shlex.join(words),
        platform=platform,
        hardware=machine.describe(platform),
        versions=machine.versions(*_PEER_PACKAGES),
        absent=lineup.absent,
    )
    seconds = flags.seconds or (_FULL_SECONDS if flags.full else _QUICK_SECONDS)
    return Runner(result, lineup, seconds, flags.memory_limit * 2**30 if flags.memory_limit else default_memory_limit())
