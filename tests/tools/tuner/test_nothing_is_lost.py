"""Storing winners keeps whatever the tuning file held, however it was saved and whoever else is writing."""

import codecs
import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jax_attn._core import tuning_file
from jax_attn._problem.tuning import Candidate, Settings, Winner

STORED = Path(__file__).with_name("format_1.json").read_bytes()
EARLIER = set(tuning_file.winners_in(STORED))


def winner(number=0):
    return Winner("another device", f"call {number}", "forward", Candidate("cpu", Settings.create(block_kib=320)))


def test_a_file_that_an_editor_saved_with_a_byte_order_mark(file):
    file.write_bytes(codecs.BOM_UTF8 + STORED)
    assert set(tuning_file.load()) == EARLIER
    tuning_file.store([winner()])
    assert set(tuning_file.load()) == EARLIER | {winner()}


@pytest.mark.parametrize("exists", [True, False])
def test_a_symbolic_link_stays_and_its_target_gets_the_winners(file, exists):
    target = file.parent / "shared" / "winners.json"
    if exists:
        target.parent.mkdir()
        target.write_bytes(STORED)
    file.symlink_to(target.relative_to(file.parent))
    tuning_file.require_writable()
    tuning_file.store([winner()])
    assert file.is_symlink()
    assert set(tuning_file.winners_in(target.read_bytes())) == {winner(), *(EARLIER if exists else ())}


def test_permissions_and_unknown_fields_stay(file):
    content = json.loads(STORED) | {"comment": "measured at 700 W"}
    file.write_text(json.dumps(content))
    file.chmod(0o660)
    tuning_file.store([winner()])
    found = json.loads(file.read_text())
    del found["devices"]["another device"]
    assert found == content and stat.S_IMODE(file.stat().st_mode) == 0o660


def test_writers_side_by_side_keep_each_others_winners(file):
    """The lock belongs to an open file, so threads contend for it just as processes do."""
    winners = [winner(number) for number in range(80)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda each: tuning_file.store([each]), winners))
    assert set(tuning_file.load()) == set(winners)


def test_a_change_within_one_tick_of_the_clock_is_kept(file):
    tuning_file.store([winner(1)])
    before = file.stat()
    assert tuning_file.load() == (winner(1),)
    file.write_text(tuning_file.text_of([winner(2)]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    tuning_file.store([winner(3)])
    assert tuning_file.load() == (winner(2), winner(3))


def test_every_damaged_file_is_kept_and_a_link_to_it_stays(file, capsys):
    file.symlink_to(target := file.with_name("shared.json"))
    names = ["shared.json.unread", "shared.json.unread.2", "shared.json.unread.3"]
    for name in names:
        target.write_text(f"for {name}")
        tuning_file.store([winner()])
        assert capsys.readouterr().out.endswith(f"{name}\n")
    assert [file.with_name(name).read_text() for name in names] == [f"for {name}" for name in names]
    assert file.is_symlink() and tuning_file.load() == (winner(),)


def test_what_is_no_regular_file_is_never_replaced(file):
    os.mkfifo(file)
    with pytest.raises(OSError, match=r"not a regular file.*Set JAX_ATTN_TUNING_FILE"):
        tuning_file.require_writable()
    assert list(file.parent.iterdir()) == [file] and file.is_fifo()
