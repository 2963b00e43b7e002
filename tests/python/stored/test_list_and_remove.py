"""`farspan cache list`, `remove` and `clear`, with documents."""

import shutil

import pytest
from checkpoints import random_checkpoint
from stored_documents import Commands, entries, prose, traces, write
from text_models import write_byte_tokenizer, write_piece_tokenizer

from farspan import LLM, Document, SamplingParams

SECRET, OTHER = prose(0, 1200), prose(1, 1200)
QUESTIONS = [prose(10 + i, 200) for i in range(5)]
ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)


@pytest.fixture
def secret(tmp_path):
    return write(tmp_path, "secret.txt", SECRET)


@pytest.fixture
def other(tmp_path):
    return write(tmp_path, "other.txt", OTHER)


def test_a_document_is_listed_once_whatever_is_asked(farspan, kv_dir, secret, other):
    farspan.read(secret, "--name", "mine")
    for question in QUESTIONS:
        farspan.ask("--doc", "mine", question=question)
        farspan.ask("-f", other, question=question)
    named, unnamed = farspan.rows()
    assert (named["name"], named["files"], unnamed["name"], unnamed["files"]) == (
        "mine", ["secret.txt"], None, ["other.txt"],
    )  # fmt: skip
    assert named["first_words"].startswith(SECRET[:40])
    assert unnamed["first_words"].startswith(OTHER[:40])
    assert named["bytes"] + unnamed["bytes"] == sum(path.stat().st_size for path in entries(kv_dir))
    lines = farspan.cli("cache", "list", kv_dir).out.splitlines()
    assert lines[1].startswith("mine ")
    assert lines[2].startswith(unnamed["id"])
    assert f"other.txt: {OTHER[:40]}" in lines[2]

    shutil.rmtree(kv_dir / "farspan-kv" / "models")
    assert [row["first_words"] for row in farspan.rows()] == [named["first_words"], ""]


def test_documents_under_one_system_message_are_told_apart(farspan, kv_dir, secret, other):
    system = ["--system", prose(2, 300)]
    farspan.ask("-f", secret, *system)
    farspan.ask("-f", other, *system)
    farspan.ask("--system", "Be brief.", question=prose(3, 200))
    plain, *rows = farspan.rows()
    assert plain["first_words"].startswith(prose(3, 200)[:40])
    ids = {row["files"][0]: row["id"] for row in rows}

    farspan.remove(ids["secret.txt"])
    assert traces(kv_dir, SECRET) == []
    assert farspan.ask("-f", other, *system)["cached_tokens"] == 1536
    assert "no document" in farspan.remove(ids["secret.txt"], status=2).err


def test_no_control_character_is_listed(farspan, kv_dir, tmp_path):
    text = "\x1b[2J\x9b\u202e" + SECRET
    farspan.read(write(tmp_path, "a\x1b[0m.txt", text))
    farspan.ask("-f", write(tmp_path, "b\x07.txt", text))
    shown = farspan.cli("cache", "list", kv_dir).out
    assert shown.count(SECRET[:20]) == 2
    assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v4", "qwen3_5_text"])
def test_removal_leaves_nothing_of_a_document_however_it_was_asked(
    cli, tmp_path, kv_dir, secret, other, family
):
    farspan = Commands(cli, write_byte_tokenizer(random_checkpoint(family, tmp_path / "model")), kv_dir)
    farspan.read(secret)
    farspan.read(other)
    farspan.ask("--doc", "secret", question=QUESTIONS[0])
    farspan.ask("-f", secret, "--system", prose(2, 90), question=QUESTIONS[1])
    farspan.ask("-f", secret, "--dtype", "float32", question=QUESTIONS[2])
    farspan.ask("--doc", "other", "-f", secret, question=QUESTIONS[3])
    with LLM(farspan.model, kv_dir=kv_dir, threads=1) as llm:
        llm.generate({"prompt": SECRET[500:] + QUESTIONS[4], "cache_salt": "a"}, ONE_TOKEN, use_tqdm=False)
    unrelated = write(tmp_path, "unrelated.txt", prose(4, 560))
    farspan.ask("-f", unrelated)
    unfinished = kv_dir / "farspan-kv" / f"{'a' * 32}.run"
    unfinished.write_bytes(bytes(5000))
    assert all(traces(kv_dir, text) for text in [SECRET, *QUESTIONS])

    farspan.remove("secret")
    assert traces(kv_dir, " ".join([SECRET, *QUESTIONS])) == []
    assert not unfinished.exists()
    assert farspan.is_ready("other")
    assert farspan.ask("-f", unrelated)["cached_tokens"] == 512
    assert "it has 'other'" in farspan.remove("secret", status=2).err


def test_removal_reaches_another_tokenizer(farspan, tiny_model, tmp_path, kv_dir, secret):
    farspan.read(secret)
    pieces = write_piece_tokenizer(shutil.copytree(tiny_model, tmp_path / "pieces"))
    Commands(farspan.cli, pieces, kv_dir).ask("-f", secret)
    farspan.remove("secret")
    assert entries(kv_dir) == []


@pytest.mark.parametrize("system", [0, 70, 80, 90, 100])
def test_a_document_shorter_than_a_page_is_removed(farspan, kv_dir, tmp_path, system):
    note = write(tmp_path, "n.txt", "The PIN is 4711, or else 0815.")
    farspan.read(note)
    for question in ("Who?", QUESTIONS[0]):
        farspan.ask("-f", note, *(["--system", prose(2, system)] if system else []), question=question)
    assert entries(kv_dir)
    farspan.remove("n")
    assert traces(kv_dir, note.read_text() + QUESTIONS[0], 6) == []


def test_a_file_that_two_documents_share_is_cut_short(model, farspan, kv_dir):
    start = prose(2, 400)
    first, second = Document("d", start + SECRET), Document("d", start + OTHER)
    with LLM(model, kv_dir=kv_dir, threads=1) as llm:
        llm.read(first, "first", use_tqdm=False)
        llm.read(second, "second", use_tqdm=False)
        answer = farspan.ask("--doc", "second")["logprobs"]
        farspan.remove("first")
        assert traces(kv_dir, SECRET) == []
        assert farspan.is_ready("second")
        again = farspan.ask("--doc", "second")
        assert (again["logprobs"], again["cached_tokens"]) == (answer, 1536)
        # This engine still has the pages in memory, and the longer file in mind.
        llm.read(first, "first", use_tqdm=False)
    assert farspan.is_ready("first")


def test_removal_says_which_documents_still_have_a_file(farspan, kv_dir, secret, other):
    farspan.read(secret)
    farspan.read(other)
    farspan.read(secret, other, "--name", "both")
    assert farspan.remove("secret").err.endswith("is also stored, and stays, in 'both'\n")
    assert farspan.is_ready("both")
    farspan.remove("both")
    assert farspan.is_ready("other")
    assert farspan.remove("other").err == ""
    assert traces(kv_dir, SECRET + OTHER) == []


def test_a_running_request_delays_removal(model, farspan, kv_dir, secret):
    farspan.read(secret)
    with LLM(model, kv_dir=kv_dir, threads=1) as llm:
        prompt = llm.tokenizer.apply_chat_template(llm.document("secret").messages(QUESTIONS[0]))
        with llm.stream(prompt, SamplingParams(max_tokens=50, ignore_eos=True)) as stream:
            next(stream)
            assert "a running request" in farspan.remove("secret", status=1).err
            assert [row["name"] for row in farspan.rows()] == ["secret"]
        farspan.remove("secret")
    assert traces(kv_dir, SECRET + QUESTIONS[0]) == []


def test_clear_spares_named_documents_unless_told(farspan, cli, kv_dir, secret, other):
    farspan.ask("-f", secret, question=QUESTIONS[0])  # Its last file also holds the question.
    farspan.read(secret)
    farspan.ask("-f", other)
    assert "--all removes them" in cli("cache", "clear", kv_dir).out
    assert traces(kv_dir, OTHER + QUESTIONS[0]) == []
    assert farspan.is_ready("secret")
    cli("cache", "clear", kv_dir, "--all")
    assert list(kv_dir.iterdir()) == []
