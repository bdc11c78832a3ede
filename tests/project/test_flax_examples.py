"""The examples of the Flax modules and of `fuse`, run as scripts."""

import re
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

EXAMPLES = Path(__file__).parents[2] / "examples"
PROMPTS = ["Name three rivers in Europe, and say where each one ends.", "Why is the sky blue?"]


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.sweep
def test_the_time_major_encoder_learns_to_ignore_padding(run, others_may_promote):
    accuracies = re.findall(r"accuracy (\S+)", run("time_major_encoder.py", "--steps", "100"))
    assert float(accuracies[0]) < 0.5 and float(accuracies[-1]) > 0.95


@pytest.mark.sweep
def test_mean_flow_draws_legible_digits_in_one_step(run, others_may_promote, tmp_path):
    with jax.numpy_rank_promotion("allow"):
        output = run("mean_flow.py", "--steps", "400", "--out", str(tmp_path / "digits.png"))
    assert int(re.search(r"reads (\d+)%", output)[1]) > 60  # By chance it would be 10.
    assert (tmp_path / "digits.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.sweep
def test_the_attention_maps_rows_sum_to_one(run, tmp_path):
    assert "sum to 1.0000" in run("attention_map.py", "--length", "1024", "--out", str(tmp_path / "map.png"))
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_fused_haiku_model_has_the_same_gradient(run, others_may_promote):
    with jax.numpy_rank_promotion("allow"):
        output = run("fuse_haiku.py", "--length", "64")
    assert output.startswith("2 of 2 fused") and float(re.search(r"differ by (\S+)", output)[1]) < 1e-5


@pytest.mark.sweep
def test_latent_attention_trains_and_decodes(run, others_may_promote):
    output = run("latent_attention.py", "--length", "40", "--heads", "2")
    differences = [float(x) for x in re.findall(r": (\S+)", output)]
    assert len(differences) == 2 and all(0 < x < 2e-2 for x in differences)
    assert "576 numbers a token" in output


@pytest.mark.sweep
def test_the_variants_are_drawn_and_timed(run):
    output = run("variants.py", "--side", "8")
    assert output.count("times as long") == 10 and output.count("█") > 8 * 18


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("variants.py --side 5", "--side must be even"),
        ("time_major_encoder.py --steps 0", "--steps must be at least 1"),
        ("latent_attention.py --length -1", "--length must be at least 2"),
        ("latent_attention.py --length 1", "--length must be at least 2"),
        ("attention_map.py --length 100", "--length must be a multiple of 512"),
        ("latent_attention.py --heads 0", "--heads must be at least 1"),
        pytest.param("train_indexer.py --length 100", "at least 4 times --count", marks=pytest.mark.peers),
        pytest.param("train_indexer.py --layer 30", "--layer must be from 0 to 29", marks=pytest.mark.peers),
        pytest.param("generate.py --model . --max-tokens 0", "--max-tokens must be", marks=pytest.mark.peers),
        pytest.param("generate.py --model .", "--model . cannot be loaded", marks=pytest.mark.peers),
        pytest.param("generate.py --model no/such/folder", "no/such/folder cannot be loaded", marks=pytest.mark.peers),
    ],
)
def test_bad_flags_end_with_a_message(run, command, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(*command.split())
    assert message in capsys.readouterr().err


def test_latent_attention_that_runs_out_of_memory_ends_with_a_message(run, monkeypatch, capsys):
    def exhausts(*arguments, **options):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 128 bytes.")

    monkeypatch.setattr(nnx, "LinearGeneral", exhausts)
    with pytest.raises(SystemExit, match="2"):
        run("latent_attention.py")
    assert "128 bytes. Lower --length" in capsys.readouterr().err


@pytest.mark.peers
def test_the_indexer_learns_to_find_the_keys_that_matter(run, others_may_promote, tmp_path):
    sizes = "--layer 3 --length 128 --count 16 --sequences 24 --steps 60"
    with jax.numpy_rank_promotion("allow"):
        output = run("train_indexer.py", *sizes.split(), "--out", str(tmp_path / "indexer.png"))
    trained, best, _, untrained = map(float, re.findall(r": (\S+)% of attention", output))
    assert 2 * untrained < 0.8 * best < trained <= best
    assert (tmp_path / "indexer.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLES / "generate.py"))


@pytest.fixture(scope="module")
def published(example):
    """Transformers' tokenizer and model, and the prompts' tokens."""
    import transformers

    folder = example["download"](example["MODEL"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = ([{"role": "user", "content": prompt}] for prompt in PROMPTS)
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]
    return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32"), prompts


@pytest.mark.peers
def test_the_published_models_logits_are_those_of_transformers(example, published):
    import torch

    _, theirs, prompts = published
    lengths = np.array([len(prompt) for prompt in prompts])
    tokens = np.array([prompt + [0] * (lengths.max() - len(prompt)) for prompt in prompts])

    @nnx.jit
    def logits(model, tokens, lengths):
        return model.embed_tokens.attend(model(tokens, query_seq_lengths=lengths, decode=True))

    # Two chunks through the cache. The shorter prompt ends within the second.
    model = example["load"](example["download"](example["MODEL"]))
    size = -(-lengths.max() // 2)
    model = nnx.view(model, batch_size=len(prompts), max_length=int(lengths.max()))
    chunks = np.split(np.pad(tokens, [(0, 0), (0, 2 * size - lengths.max())]), 2, axis=1)
    with jax.default_matmul_precision("highest"):
        got = np.concatenate([logits(model, chunk, lengths - n * size) for n, chunk in enumerate(chunks)], axis=1)
    for ours, prompt in zip(got, prompts, strict=True):
        expected = theirs(torch.tensor([prompt])).logits[0].detach().numpy()
        np.testing.assert_allclose(ours[: len(prompt)], expected, rtol=0, atol=1e-3)


@pytest.mark.peers
def test_generate_prints_the_replies_that_transformers_gives(run, published):
    import torch

    tokenizer, theirs, prompts = published
    replies = [theirs.generate(torch.tensor([x]), max_new_tokens=12, do_sample=False)[0, len(x) :] for x in prompts]
    expected = [
        f"> {x}\n{tokenizer.decode(reply, skip_special_tokens=True)}\n"
        for x, reply in zip(PROMPTS, replies, strict=True)
    ]
    assert run("generate.py", *PROMPTS, "--max-tokens", "12") == "\n".join(expected)


@pytest.mark.peers
def test_serve_gives_the_replies_that_transformers_gives(run, published, monkeypatch):
    """The pool is too small for all at once, and every prompt takes several chunks."""
    import torch

    monkeypatch.syspath_prepend(EXAMPLES)
    (tokenizer, theirs, _), serve = published, runpy.run_path(str(EXAMPLES / "serve.py"))
    output = run("serve.py", "--max-tokens", "20", "--pages", "10", "--chunk", "12")
    for question in serve["QUESTIONS"]:
        chat = [{"role": "system", "content": serve["SYSTEM"]}, {"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        reply = theirs.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[0, len(prompt) :]
        assert f"> {question}\n{tokenizer.decode(reply, skip_special_tokens=True)}\n\n" in output
    assert re.search(r"\d+ tokens a second.* pool was \d+% full", output)
    assert "Tokyo" in run("serve.py", "What is the capital of Japan?", "--int8", "--max-tokens", "12")
