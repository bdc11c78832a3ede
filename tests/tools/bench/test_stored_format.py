"""Reports that users saved stay readable. Never edit a stored file here: add one for a new version."""

import codecs
import errno
import functools
import json
import operator
import os
from pathlib import Path

import pytest

from jax_attn.__main__ import _main as main
from jax_attn._problem.layout import Layout
from jax_attn._tools.bench import report, tables

VERSION_1 = Path(__file__).with_name("version_1.json")
MISSING = object()
OUR_RESULT = ("rows", 0, "results", "jax_attn")


def assert_contains(whole, part):
    if isinstance(part, dict):
        for name, value in part.items():
            assert_contains(whole[name], value)
    elif isinstance(part, list):
        for pair in zip(whole, part, strict=True):
            assert_contains(*pair)
    else:
        assert whole == part


def test_version_1_opens_whole(tmp_path):
    loaded = report.load(VERSION_1)
    loaded.save(tmp_path / "again.json")
    assert_contains(*(json.loads(path.read_text()) for path in (tmp_path / "again.json", VERSION_1)))
    assert all(
        f"**{suite}**" in tables.full_text(loaded, brief) for suite in loaded.suites() for brief in (False, True)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "jax_attn.bench", "version": 2}', "Upgrade jax_attn"),
        ('{"format": "other", "version": 1}', "not a file that `bench --json` wrote"),
        (VERSION_1.read_text()[:500], "not a file that `bench --json` wrote"),
        ("[]", "not a file that `bench --json` wrote"),
    ],
    ids=["later", "foreign", "truncated", "list"],
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "file.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        report.load(tmp_path / "file.json")


def small_report():
    """A timed row, one that is compared with it, and one that has only memory."""
    content = json.loads(VERSION_1.read_text())
    first, second = content["rows"][:2]
    for row in (first, second):
        row["results"] = {name: x | {"seconds": x["seconds"][:2]} for name, x in list(row["results"].items())[:2]}
    untimed = first | {"suite": "memory", "results": {"jax_attn": {"status": "ok", "temporary_bytes": 8}}}
    return json.loads(json.dumps(content | {"rows": [first, second | {"baseline": 0}, untimed]}))


def edited(folder, place, value):
    content = small_report()
    parent = functools.reduce(operator.getitem, place[:-1], content)
    if value is MISSING:
        del parent[place[-1]]
    else:
        parent[place[-1]] = value
    (folder / "file.json").write_text(json.dumps(content))
    return folder / "file.json"


def places_in(content):
    if isinstance(content, dict | list):
        for key in content if isinstance(content, dict) else range(len(content)):
            yield (key,)
            yield from ((key, *rest) for rest in places_in(content[key]))


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("hardware",), MISSING, "`hardware`"),
        (("rows",), MISSING, "`rows`"),
        (("created",), 2026, "$.created"),
        (("rows", 1, "flop"), "many", "$.rows[1].flop"),
        (("rows", 1, "baseline"), 3, "`rows[1].baseline`"),
        (("rows", 2, "case", "dtype"), "double", "`rows[2].case.dtype`"),
        (("rows", 2, "case", "heads"), 0, "`rows[2].case.heads`"),
        (("rows", 2, "case", "time_major"), "yes", "`rows[2].case` must have booleans for `time_major`"),
        (OUR_RESULT, MISSING, "`rows[0].results`"),
        ((*OUR_RESULT, "status"), "fine", "'fine'"),
        ((*OUR_RESULT, "seconds"), [0.1], "`rows[0].results.jax_attn.seconds`"),
    ],
)
def test_load_names_the_field_that_is_wrong(tmp_path, place, value, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--load", str(edited(tmp_path, place, value))])
    printed, error = capsys.readouterr()
    assert not printed
    assert message in error and "Mend it" in error


@pytest.mark.parametrize("value", [MISSING, None, "text", -1, 0, float("nan"), [], {}], ids=lambda x: type(x).__name__)
def test_whatever_opens_can_be_shown_and_saved(tmp_path, value):
    for place in places_in(small_report()):
        try:
            loaded = report.load(edited(tmp_path, place, value))
        except ValueError as error:
            assert "not a file that `bench --json` wrote" in str(error), place
        else:
            assert all("Versions" in tables.full_text(loaded, brief) for brief in (False, True)), place
            loaded.save(tmp_path / "again.json")
            assert report.load(tmp_path / "again.json") == loaded, place


@pytest.mark.parametrize("place", [(), ("rows", 0), ("rows", 0, "case"), OUR_RESULT])
def test_a_field_that_a_later_release_added_is_passed_over(tmp_path, place):
    assert len(report.load(edited(tmp_path, (*place, "later"), [1])).rows) == 3


@pytest.mark.parametrize(("flag", "layout"), [("time_major", Layout.TIME_MAJOR), ("heads_first", Layout.HEADS_FIRST)])
def test_a_layout_is_stored_as_its_keyword(tmp_path, flag, layout):
    loaded = report.load(edited(tmp_path, ("rows", 0, "case", flag), True))
    assert [row.case.layout for row in loaded.rows] == [layout, Layout.BATCH_MAJOR, Layout.BATCH_MAJOR]
    loaded.save(tmp_path / "again.json")
    case = json.loads((tmp_path / "again.json").read_text())["rows"][0]["case"]
    assert case[flag] is True and "layout" not in case


def test_a_case_with_two_layouts_is_refused(tmp_path):
    case = small_report()["rows"][0]["case"] | {"time_major": True, "heads_first": True}
    with pytest.raises(ValueError, match=r"`rows\[0\].case` must .* at most one that is true"):
        report.load(edited(tmp_path, ("rows", 0, "case"), case))


def test_a_report_that_an_editor_saved_with_a_byte_order_mark(tmp_path):
    (tmp_path / "file.json").write_bytes(codecs.BOM_UTF8 + VERSION_1.read_bytes())
    assert report.load(tmp_path / "file.json") == report.load(VERSION_1)


def test_a_save_that_fails_leaves_the_last_one(tmp_path, monkeypatch):
    loaded, file = report.load(VERSION_1), tmp_path / "file.json"
    loaded.save(file)

    def on_a_full_disk(path, *_, **__):
        path.open("w").close()
        raise OSError(errno.ENOSPC, "No space left on device")

    for method in ("write_text", "write_bytes"):
        monkeypatch.setattr(Path, method, on_a_full_disk)
    with pytest.raises(OSError, match="No space"):
        loaded.save(file)
    assert report.load(file) == loaded and list(tmp_path.iterdir()) == [file]


def test_a_report_is_saved_through_a_link_and_into_a_pipe(tmp_path):
    empty, link, pipe = report.Report("", "", "cpu", "", {}), tmp_path / "link", tmp_path / "pipe"
    link.symlink_to("file.json")
    empty.save(link)
    assert link.is_symlink() and report.load(tmp_path / "file.json") == empty

    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        empty.save(pipe)
        assert pipe.is_fifo() and reader.read() == link.read_bytes()


@pytest.mark.parametrize("flag", ["--json", "--plot"])
def test_no_flag_writes_over_the_report_that_is_loaded(tmp_path, flag, capsys):
    file = edited(tmp_path, ("later",), [1])
    before = file.read_bytes()
    (tmp_path / "link.svg").symlink_to(file)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--load", str(file), flag, str(tmp_path / "link.svg")])
    assert "name the same file" in capsys.readouterr().err and file.read_bytes() == before
