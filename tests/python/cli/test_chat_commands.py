"""The commands of `farspan chat`, with lines that are typed or piped."""

import json
import os
import shlex
import stat
from pathlib import Path

import pytest
from text_models import with_tokenizer

from farspan import Document
from farspan.cli import _transcript
from farspan.cli import chat as chat_command

BRIEF = ["--json", "--max-tokens", 4, "--logprobs", 0]


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    return with_tokenizer(tiny_model, tmp_path_factory.mktemp("text_model"))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("a.txt").write_text("The auditor is Okafor.")
    Path("Ann's notes.txt").write_text("Déjà vu")


@pytest.fixture
def chat(cli, model, monkeypatch):
    """Returns what tells the answers' prompts apart, and standard error."""

    def chat(*lines, flags=(), typed=True, status=0):
        waiting = iter(lines)
        monkeypatch.setattr(chat_command, "is_typed", lambda: typed)
        monkeypatch.setattr(chat_command, "_read_turn", lambda: next(waiting, None))
        monkeypatch.setattr(chat_command, "read_lines", lambda: waiting)
        shown = cli("chat", model, *BRIEF, *flags, status=status)
        answers = map(json.loads, shown.out.splitlines())
        return [(one["prompt_tokens"], one["logprobs"], one.get("sources")) for one in answers], shown.err

    return chat


def test_help_lists_every_command(chat):
    answers, said = chat("/help", flags=["--quiet"])
    assert answers == []
    assert [line.split()[0] for line in said.splitlines()[:7]] == [
        *["/file", "/save", "/load", "/clear", "/help", "/exit", "//TEXT"]
    ]


@pytest.mark.parametrize("line", ["/quit", " /etc/hosts is what?", "/", "/file", "/clear all", "/save ''"])
def test_no_unknown_or_malformed_command_reaches_the_model(chat, line):
    answers, said = chat(line, "Hi")
    assert (answers, line.split()[0] in said.partition("error:")[2]) == (chat("Hi")[0], True)
    assert chat(line, "Hi", typed=False, status=2)[0] == []


def test_two_slashes_send_one(chat, cli, model):
    asked = json.loads(cli("run", model, "/etc?", "--no-stdin", *BRIEF).out)
    assert chat("//etc?")[0][0][1] == asked["logprobs"]


@pytest.mark.parametrize(
    ("operand", "paths"),
    [
        ("a.txt", ["a.txt"]),
        ("Ann's notes.txt", ["Ann's notes.txt"]),
        ("~/a.txt", ["~/a.txt"]),
        ("""a.txt "Ann's notes.txt" """, ["a.txt", "Ann's notes.txt"]),
        (r"Ann\'s\ notes.txt", ["Ann's notes.txt"]),
        ("*.txt", ["*.txt"]),
    ],
)
def test_file_is_as_the_flag(chat, operand, paths):
    by_flag, _ = chat("Who?", flags=[f"--file={path}" for path in paths])
    assert chat(f"/file {operand}", "Who?")[0] == by_flag != chat("Who?")[0]


def test_a_file_goes_before_the_next_turn_and_has_sources_in_all_later_ones(chat):
    answers, _ = chat("/file a.txt", "Who?", "/file Ann's notes.txt", "And?", "So?", flags=["--sources"])
    named = [{source["file"] for source in sources} for *_, sources in answers]
    assert named == [{"a.txt"}, {"a.txt", "Ann's notes.txt"}, {"a.txt", "Ann's notes.txt"}]


def test_sources_need_a_document(chat, cli, model):
    assert "--sources needs a document" in chat("Hi", flags=["--sources"], typed=False, status=2)[1]
    assert "--sources needs a document" in cli("run", model, "Hi", "--sources", status=2).err
    assert "--raw" in cli("run", model, "Hi", "-f", "a.txt", "--sources", "--raw", status=2).err
    shown = cli("run", model, "Who?", "-f", "a.txt", "--sources", "--max-tokens", 3)
    assert "1. a.txt, line 1" in shown.out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("/file missing.txt", "missing.txt"),
        ("/file -", "must name a file"),
        ("/file long.txt", "add --context 6K"),
    ],
)
def test_a_file_that_is_refused_changes_nothing(chat, line, cause):
    Path("long.txt").write_text("x" * 5000)
    answers, said = chat("One?", line, "Two?")
    assert (answers, cause in said) == (chat("One?", "Two?")[0], True)


def test_a_saved_chat_goes_on_as_if_it_had_never_stopped(chat):
    opening = ["/file a.txt", "One?", "/file Ann's notes.txt"]
    whole, _ = chat(*opening, "/save ~/my chat.json", "Two?", flags=["--system", "Be brief"])
    Path("a.txt").unlink()
    assert chat("Other", "/load my chat.json", "Two?")[0][1:] == whole[1:]
    assert stat.S_IMODE(os.stat("my chat.json").st_mode) == 0o600
    assert "--system in place of its own" in chat("/load my chat.json", flags=["--system", "No"])[1]


def test_a_saved_document_keeps_its_pages_and_its_path():
    document = Document("r.pdf", "One. Two.", (0, 5), has_lines=False, path="caf\udce9/r.pdf", stored_at=5)
    transcript = _transcript.Transcript(documents=(document,)).answered("Q", "A")
    _transcript.save(transcript, "saved")
    loaded = _transcript.load("saved")
    assert (loaded, loaded.all_documents[0].stored_at) == (transcript, 5)


def test_save_replaces_only_a_saved_chat(chat):
    os.mkfifo("pipe")
    Path("other.json").write_text("{}")
    _, said = chat("/save a.txt", "/save other.json", "/save .", "/save pipe", "/save no/folder")
    assert (said.count("is not a saved chat"), "no/folder: No such file" in said) == (4, True)
    assert (Path("a.txt").read_text(), Path("other.json").read_text()) == ("The auditor is Okafor.", "{}")
    chat("/save saved", "One?", "/save saved")
    assert len(_transcript.load("saved").exchanges) == 1


def test_a_save_that_fails_leaves_the_earlier_one(chat, monkeypatch):
    chat("One?", "/save saved")
    before = sorted(os.listdir()), Path("saved").read_bytes()

    def fail(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    assert "saved: No space left" in chat("/save saved")[1]
    assert (sorted(os.listdir()), Path("saved").read_bytes()) == before


SAVED = {"format": "farspan chat", "version": 1, "exchanges": [], "documents": []}
PAGES = {"name": "a", "text": "abc", "pages": [2, 1], "has_lines": False}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[1, 2", "nor whole JSON"),
        ("[]", "not a saved chat"),
        (json.dumps(SAVED | {"version": 2}), "version 2"),
        (json.dumps(SAVED | {"exchanges": [{"documents": [], "question": 1}]}), "question must be"),
        (json.dumps(SAVED | {"documents": [PAGES]}), "pages must be"),
        (json.dumps(SAVED | {"system": "x" * 5000}), "add --context"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_leaves_the_conversation_alone(chat, content, cause):
    Path("bad").write_text(content)
    answers, said = chat("One?", "/load bad", "Two?")
    assert (answers, cause in said) == (chat("One?", "Two?")[0], True)


def test_a_full_context_says_what_to_do_and_that_works(chat):
    turn = "x" * 2100
    answers, said = chat(turn, turn, "/save saved", "/clear", turn)
    [refusal] = [line for line in said.splitlines() if "the context is full" in line]
    assert (len(answers), all(word in refusal for word in ("/clear", "/save", "/load"))) == (2, True)
    [(tokens, *_)], _ = chat("/load saved", turn, flags=shlex.split(refusal.rpartition(" add ")[2]))
    assert tokens > 4200


def test_clear_is_advised_only_where_it_helps(chat):
    Path("long.txt").write_text("x" * 5000)
    Path("half.txt").write_text("x" * 2100)
    _transcript.save(_transcript.Transcript().answered("x" * 5000, "A"), "saved")
    _, said = chat("x" * 2100, "/file half.txt", "/file long.txt", "/load saved")
    ways = [line.rpartition("), ")[2].split()[0] for line in said.splitlines() if "error" in line]
    assert ways == ["either", "/save", "/load"]


def test_an_answer_that_fills_the_context_says_so(chat):
    flags = ["--max-model-len", 64, "--max-tokens", 100, "--ignore-eos"]
    assert "the context is full. /clear" in chat("Hi", flags=flags)[1]
