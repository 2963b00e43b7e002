"""`farspan read`, --doc, and the same in Python."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
from checkpoints import random_checkpoint, random_tokens
from stored_documents import Commands, entries, prose, write
from text_models import with_tokenizer, write_byte_tokenizer

from farspan import LLM, Document, SamplingParams, Tokenizer, stored_document

TEXT = prose(0, 1500)
ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)


@pytest.fixture
def book(tmp_path):
    return write(tmp_path, "book.txt", TEXT)


def needed_bytes(refusal):
    return int(re.search(r"set kv_disk to at least (\d+) bytes", refusal)[1])


def crowd(model, kv_dir, kv_disk):
    """Another engine sends more through the folder than it holds."""
    with LLM(model, kv_dir=kv_dir, kv_disk=kv_disk, threads=1) as llm:
        for first in range(4):
            llm.generate([[first, *random_tokens(1100)]], ONE_TOKEN, use_tqdm=False)


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v32", "deepseek_v4", "qwen3_5_text"])
def test_a_document_fits_the_size_that_is_named_and_is_never_evicted(cli, tmp_path, kv_dir, book, family):
    model = write_byte_tokenizer(random_checkpoint(family, tmp_path / "model"))
    farspan = Commands(cli, model, kv_dir)
    cold = Commands(cli, model, tmp_path / "cold").ask("-f", book)

    size = needed_bytes(farspan.read(book, "--kv-disk", 1000, status=2))
    assert (farspan.rows(), entries(kv_dir)) == ([], [])
    farspan.read(book, "--kv-disk", size - 1, status=2)
    stored = farspan.read(book, "--kv-disk", size)
    assert (stored["name"], stored["computed_tokens"]) == ("book", 1408)
    assert 0.95 * size < stored["bytes"] <= size

    book.unlink()
    crowd(model, kv_dir, 2 * size)
    crowd(model, kv_dir, size // 2)
    warm = farspan.ask("--doc", "book")
    assert (warm["cached_tokens"], warm["logprobs"]) == (1408, cold["logprobs"])
    assert "computed" not in warm["notes"]


@pytest.mark.slow
def test_each_rank_keeps_its_part(farspan, model, kv_dir, book):
    ranks = ["--tensor-parallel-size", 2]
    size = needed_bytes(farspan.read(book, *ranks, "--kv-disk", 1000, status=2))
    farspan.read(book, *ranks, "--kv-disk", size)
    crowd(model, kv_dir, size)
    assert farspan.is_ready("book")
    assert [(row["name"], len(row["keys"])) for row in farspan.rows() if row["kept"]] == [("book", 2)]


def test_documents_that_are_kept_count_against_the_cap(farspan, model, kv_dir, book, tmp_path):
    first = farspan.read(book)["bytes"]
    other = write(tmp_path, "other.txt", prose(1, 1500))
    refusal = farspan.read(other, "--kv-disk", first * 3 // 2, status=2)
    assert "kept already" in refusal
    assert [row["name"] for row in farspan.rows()] == ["book"]
    farspan.read(other, "--kv-disk", needed_bytes(refusal))
    assert farspan.is_ready("book")

    def capacity(folder):
        with LLM(model, kv_dir=folder, kv_disk=4 * first, kv_memory="8MiB", threads=1) as llm:
            return llm.info()["kv_capacity_tokens"]

    assert capacity(tmp_path / "empty") - capacity(kv_dir) == 1408

    def submit(kv_disk):
        with LLM(model, kv_dir=kv_dir, kv_disk=kv_disk, kv_memory="1MiB", threads=1) as llm:
            llm.stream([0] * 4000, ONE_TOKEN).close()

    with pytest.raises(ValueError, match="set kv_disk") as refusal:
        submit(2 * first)
    submit(needed_bytes(str(refusal.value)))


def test_the_flags_are_kept_and_others_are_refused(farspan, book, model, tmp_path):
    template = write(
        tmp_path, "own.jinja", "{% for m in messages %}<|start|>{{ m.content }}{% endfor %}<|end|>"
    )
    flags = ["--dtype", "fp32", "--context", "8K", "--system", "Be brief.", "--chat-template", template]
    cold = Commands(farspan.cli, model, tmp_path / "cold").ask("-f", book, *flags)
    farspan.read(book, *flags)
    for repeated in (flags, ["--context", "6K", "--speculative", "ngram", "--device", "auto"]):
        assert farspan.ask("--doc", "book", *repeated)["cached_tokens"] == 1408
    template.unlink()
    assert farspan.ask("--doc", "book")["logprobs"] == cold["logprobs"]
    assert farspan.read(book)["computed_tokens"] == 0

    for flag, *value in [
        ("--dtype", "float16"),
        ("--kv-cache-dtype", "int8"),
        ("--context", "16K"),
        ("--system", "Be long."),
        ("--chat-template", "{{ messages }}"),
        ("--raw",),
    ]:
        assert flag in farspan.ask("--doc", "book", flag, *value, status=2)
    assert "enable_prefix_caching" in farspan.ask("--doc", "book", "--no-enable-prefix-caching", status=2)
    assert "it has 'book'" in farspan.ask("--doc", "boko", status=2)
    twin = Commands(farspan.cli, shutil.copytree(model, tmp_path / "twin"), farspan.kv_dir)
    assert f"with the model {model}, not {twin.model}" in twin.ask("--doc", "book", status=2)


def test_a_template_keeps_the_date_of_the_reading(farspan, book, model, monkeypatch):
    template = "{{ strftime_now('%Y') }}{% for m in messages %}<|start|>{{ m.content }}{% endfor %}<|end|>"
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time", lambda: 1e9)
        farspan.read(book, "--chat-template", template)
    assert farspan.is_ready("book")
    assert farspan.read(book)["computed_tokens"] == 0
    messages = stored_document("book", farspan.kv_dir).messages("Who?")
    written = Tokenizer(model).apply_chat_template(messages, chat_template=template, tokenize=False)
    assert written.startswith("2001<|start|>")


def test_a_name_is_text_and_loses_nothing(farspan, book, kv_dir, tmp_path):
    name = "../../Café 1/*"
    farspan.read(book, "--name", name)
    assert "in use" in farspan.read(write(tmp_path, "new.txt", prose(1, 300)), "--name", name, status=2)
    assert farspan.is_ready(name)
    assert farspan.ask("--doc", "../../Cafe\u0301 1/*")["cached_tokens"] >= 1408
    assert {path.name for path in tmp_path.iterdir()} == {"book.txt", "new.txt", "kv"}
    assert not any(path.stat().st_mode & 0o077 for path in [kv_dir, *kv_dir.rglob("*")])
    for bad in ("", " ", "a\x1b[2J", "a" * 256):
        assert "--name must be" in farspan.read(book, "--name", bad, status=2)


def test_only_read_and_doc_use_the_default_folder(farspan, cli, model, book, tmp_path):
    ask = ["run", model, "Who?", "--max-tokens", 1, "--no-stdin", "--json"]
    cli(*ask, "-f", book)
    assert cli("cache", "list").out == "0 B in all\n"
    assert not (tmp_path / "user cache").exists()
    assert "--doc book" in cli("read", model, book).out
    assert json.loads(cli(*ask, "--doc", "book").out)["cached_tokens"] == 1408
    assert entries(tmp_path / "user cache" / "farspan" / "kv")
    assert "is up to date" in cli("cache", "refresh", model).out
    cli("cache", "remove", "book")
    assert cli("cache", "list").out == "0 B in all\n"


def test_a_model_without_a_template_and_a_short_document(cli, tiny_model, tmp_path, kv_dir, book):
    farspan = Commands(cli, with_tokenizer(tiny_model, tmp_path / "base", chat_template=None), kv_dir)
    farspan.read(book)
    assert farspan.is_ready("book")
    assert farspan.read(write(tmp_path, "note.txt", "Short."))["bytes"] == 0
    assert farspan.ask("--doc", "note")["prompt_tokens"] == len("Short.\n\nWho?")


def test_the_prefix_ends_where_any_question_parts(model, kv_dir):
    with LLM(model, kv_dir=kv_dir, threads=1) as llm:
        for length in range(231, 241):
            stored = llm.read(Document("d", prose(length, length)), str(length), use_tqdm=False)
            assert stored.tokens == len("<user: ==> d <==\n") + length
            [out] = llm.chat(stored.messages("Who?"), ONE_TOKEN, use_tqdm=False)
            assert out["cached_tokens"] == stored.tokens // 128 * 128


_STOPS_ITSELF = """
import os, sys, time
from farspan import LLM, Document, _core
model, kv_dir, text, number = sys.argv[1:]
def stop(name, array, positions):
    if positions[0] >= 1280:
        while not any(one["tokens"] for one in _core.list_cache(kv_dir)):
            time.sleep(0.01)
        os.kill(os.getpid(), int(number))
llm = LLM(model, kv_dir=kv_dir, threads=1, max_num_batched_tokens=256)
llm.hook("layers.0.x_input", stop)
llm.read(Document("book.txt", text), "book")
"""


@pytest.mark.parametrize(("stop", "left"), [(signal.SIGINT, 128), (signal.SIGKILL, 384)])
def test_reading_goes_on_after_an_interruption(farspan, model, kv_dir, book, stop, left):
    command = [sys.executable, "-c", _STOPS_ITSELF, model, kv_dir, TEXT, str(int(stop))]
    assert subprocess.run(command, capture_output=True, check=False).returncode == -stop
    assert re.search(r"book \(\d\d% read\)", farspan.cli("cache", "list", kv_dir).out)
    assert farspan.read(book)["computed_tokens"] == left
    assert farspan.is_ready("book")


def test_what_is_missing_or_outdated_is_computed_and_kept_again(cli, model, kv_dir, book, tmp_path):
    farspan = Commands(cli, shutil.copytree(model, tmp_path / "model"), kv_dir)
    size = farspan.read(book)["bytes"]
    answer = farspan.ask("--doc", "book")["logprobs"]
    book.unlink()

    def lose_a_file():
        min(entries(kv_dir), key=lambda path: path.stat().st_size).unlink()

    def lose_the_keep_file():
        entries(kv_dir, "documents/*.keep")[0].write_text("damaged")

    def change_the_key():
        (farspan.model / "model.safetensors").touch()

    for fault in (lose_a_file, lose_the_keep_file, change_the_key):
        fault()
        assert farspan.ask("--doc", "book")["logprobs"] == answer
        crowd(model, kv_dir, 2 * size)
        assert farspan.is_ready("book")
        assert len(entries(kv_dir, "documents/*.keep")) == 1

    change_the_key()
    assert "nothing to refresh" in cli("cache", "refresh", kv_dir, farspan.model, "--dtype", "float32").out
    assert "book: computed 1,408 tokens" in cli("cache", "refresh", kv_dir, farspan.model).out
    farspan.model = farspan.model.rename(tmp_path / "moved")
    assert farspan.is_ready("book")


def test_a_record_that_cannot_be_read_is_refused_and_can_be_removed(farspan, kv_dir, book):
    farspan.read(book)
    farspan.ask("--doc", "book", question=prose(1, 200))
    [record] = entries(kv_dir, "documents/*.jsonl")
    intact = record.read_text()
    for content, cause in [
        (intact.replace(TEXT[700:710], "0123456789"), "is damaged"),
        (intact.replace('"version":1', '"version":2'), "of version 2"),
        (intact[:50], "is damaged"),
    ]:
        record.write_text(content)
        assert cause in farspan.ask("--doc", "book", status=2)
    assert "without a record" in farspan.cli("cache", "list", kv_dir).out
    farspan.remove("book")
    assert entries(kv_dir) + entries(kv_dir, "documents/*") == []


def test_in_python(model, kv_dir):
    documents = [Document("a.pdf", TEXT, pages=(0, 700), has_lines=False), Document("b.txt", "More.")]
    with LLM(model, kv_dir=kv_dir, dtype="float32", threads=1) as llm:
        read = llm.read(documents, "both", system="Be brief.", use_tqdm=False)
        with pytest.raises(ValueError, match="documents must be"):
            llm.read("book.txt", "book")
        with pytest.raises(ValueError, match="with system 'Be brief"):
            llm.read(documents, "both")
    stored = stored_document("both", kv_dir)
    assert (stored, stored.documents) == (read, documents)
    with LLM(stored.model, **stored.options) as llm:
        [out] = llm.chat(llm.document("both").messages("Who?"), ONE_TOKEN, use_tqdm=False)
        assert out["cached_tokens"] == stored.tokens // 128 * 128
    for options, cause in [({"kv_dir": kv_dir}, "with dtype 'float32'"), ({}, "opened without one")]:
        with LLM(model, **options) as llm, pytest.raises(ValueError, match=cause):
            llm.document("both")
