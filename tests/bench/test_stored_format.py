"""Reports that users saved stay readable. Never edit a stored file here: add one for a new version."""

import json
from pathlib import Path

import pytest

from jax_attn._tools.bench import report, tables

VERSION_1 = Path(__file__).with_name("version_1.json")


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
    assert all(f"**{suite}**" in tables.whole(loaded, brief) for suite in loaded.suites() for brief in (False, True))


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
