"""Tuning files that users stored stay in force. Never edit a stored file here: add one for a new format."""

import json
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jax_attn
from jax_attn._backends.cuda import nvrtc
from jax_attn._backends.kernel_options import ATTENTION_OPTIONS
from jax_attn._core import tuning_file
from jax_attn._problem.tuning import Candidate, Settings, Winner

FORMAT_1 = Path(__file__).with_name("format_1.json")
QUERY, KEY = (jax.ShapeDtypeStruct((1, 8192, heads, 128), jnp.bfloat16) for heads in (32, 8))
WINNER = Winner("another device", "another call", "forward", Candidate("cpu", Settings.create(block_kib=320)))
pytestmark = pytest.mark.skipif(nvrtc.unavailable() is not None, reason="needs NVRTC")


def explained(arch="sm_90", **options):
    return str(jax_attn.explain(QUERY, KEY, KEY, arch=arch, **{"is_causal": True} | options))


def test_format_1_is_in_force(file):
    file.write_bytes(FORMAT_1.read_bytes())
    text = explained()
    assert "forward: wgmma, tiles of 128 queries x 112 keys" in text and "2 of a group's heads in a block" in text
    assert "forward on cuda_sm90, backward on cuda_sm90" in text and "cuda_sm80: `tune` found cuda_sm90 faster" in text
    assert "forward on cuda_sm80, backward on cuda_sm80" in explained(local_window_size=(1023, 0), logits_soft_cap=50)
    for other in (explained("sm_80"), explained(is_causal=False), explained(implementation="cuda_sm80")):
        assert "tuned" not in other


def test_a_precise_calls_own_winners_come_before_those_of_its_rounded_twin(file):
    file.write_bytes(FORMAT_1.read_bytes())
    first = tuning_file.load()[0]
    tuning_file.store(
        [first._replace(tuning_key=f"{first.tuning_key}, precise-gradients", candidate=Candidate("cuda_sm1000"))]
    )
    assert "choice of cuda_sm1000" in explained() and "112 keys" in explained(precise_gradients=False)


def test_every_option_keeps_its_tuning_key():
    assert " ".join(
        option().tuning_key for option in sorted(ATTENTION_OPTIONS, key=lambda option: option.__name__)
    ).split() == [
        *(
            "alibi",
            "batch-invariant",
            "dropout",
            "key-lengths",
            "left",
            "4294967295",
            "mask-mod",
            "max-logit",
            "offsets",
        ),
        *(
            "positions",
            "query-lengths",
            "right",
            "4294967295",
            "score-mod",
            "segments",
            "sinks",
            "soft-cap",
        ),
        *("traced-left", "traced-right", "traced-scale"),
    ]


def test_storing_keeps_all_other_winners(file):
    file.write_bytes(FORMAT_1.read_bytes())
    tuning_file.store([WINNER._replace(candidate=Candidate("xla"))])
    tuning_file.store([WINNER])
    content = json.loads(file.read_text())
    entry = {"implementation": "cpu", "settings": {"block_kib": 320}}
    assert content["devices"].pop("another device") == {"another call": {"forward": entry}}
    assert content == json.loads(FORMAT_1.read_text())


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:300],
        lambda text: "",
        lambda text: "[]",
        lambda text: "\udcff" + text,
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"forward"', '"sideways"'),
        lambda text: text.replace('"keys": 112', '"keys": [112]'),
    ],
    ids=["truncated", "empty", "list", "binary", "later", "pass", "setting"],
)
def test_a_damaged_file_is_ignored_with_one_warning_and_never_overwritten(file, damage):
    file.write_bytes(content := damage(FORMAT_1.read_text()).encode(errors="surrogateescape"))
    with pytest.warns(UserWarning, match=f"ignores the tuning file {file}") as caught:
        assert "tuned" not in explained() + explained()
        tuning_file.store([WINNER])
    assert len(caught) == 1
    assert tuning_file.load() == (WINNER,) and file.with_name("tuning.json.unread").read_bytes() == content


@pytest.mark.parametrize(("old", "new"), [('"keys": 112', '"keys": 4096'), ('"cuda_sm90"', '"cuda_sm1000"')])
def test_a_winner_that_is_not_valid_here_gives_way_with_a_warning(file, old, new):
    file.write_text(FORMAT_1.read_text().replace(old, new))
    assert "forward: wgmma, tiles of 128 queries x 128 keys" in explained() and "cannot use" in explained()
    step = jax.jit(lambda *arrays: jax_attn.dot_product_attention(*arrays, is_causal=True))
    with jax_attn.use_implementation(None, arch="sm_90"), pytest.warns(UserWarning, match="cannot use the tuning file"):
        assert "sm90_forward" in step.trace(QUERY, KEY, KEY).lower(lowering_platforms=("cuda",)).as_text()


def test_winners_for_other_head_dims_leave_a_program_as_it_was(file):
    def program():
        return str(jax.make_jaxpr(lambda x: jax_attn.dot_product_attention(x, x, x))(KEY.update(shape=(1, 8, 1, 28))))

    before = program()
    file.write_bytes(FORMAT_1.read_bytes())
    with warnings.catch_warnings(action="error"):
        assert program() == before
