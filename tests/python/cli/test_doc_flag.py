"""--doc beside the other flags of `run`, and beside the commands of `chat`. A token is a byte."""

import json
import shlex
from pathlib import Path

import pytest
from stored_documents import prose
from text_models import with_tokenizer

from farspan.cli import chat as chat_command

STORED = 1408  # the whole pages of the book
BRIEF = ["--json", "--max-tokens", 2, "--logprobs", 0, "--threads", 1]


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    return with_tokenizer(tiny_model, tmp_path_factory.mktemp("text_model"))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("book.txt").write_text(prose(0, 1500))
    Path("new").mkdir()
    Path("new/book.txt").write_text("The auditor is Okafor.")


@pytest.fixture
def run(cli):
    return lambda model, *flags: json.loads(cli("run", model, "Who?", "--no-stdin", *BRIEF, *flags).out)


@pytest.fixture
def chat(cli, model, monkeypatch):
    def chat(*lines, flags=()):
        waiting = iter(lines)
        monkeypatch.setattr(chat_command, "is_typed", lambda: True)
        monkeypatch.setattr(chat_command, "_read_turn", lambda: next(waiting, None))
        shown = cli("chat", model, *BRIEF, *flags)
        return list(map(json.loads, shown.out.splitlines())), shown.err

    return chat


def advice(said):
    [refusal] = [line for line in said.splitlines() if line.startswith("farspan: error")]
    return shlex.split(refusal.rpartition(" add ")[2])


def test_more_files_follow_it_under_names_of_their_own(cli, model, run, chat, tmp_path):
    cli("read", model, "book.txt")
    cold = run(model, "-f", "book.txt", "new/book.txt", "--sources")
    other = tmp_path / "new" / "book.txt"
    [typed], _ = chat(f"/file {other}", "Who?", flags=["--doc", "book", "--sources"])
    assert typed["cached_tokens"] == STORED
    for warm in (typed, run(model, "--doc", "book", "-f", other, "--sources")):
        assert (warm["logprobs"], warm["sources"]) == (cold["logprobs"], cold["sources"])


def test_a_model_without_a_template_finds_it_before_more_files(cli, tiny_model, run, tmp_path):
    base = with_tokenizer(tiny_model, tmp_path / "base", chat_template=None)
    cli("read", base, "book.txt")
    assert run(base, "--doc", "book", "-f", "new/book.txt")["cached_tokens"] == STORED


def test_a_saved_chat_keeps_the_document_and_its_own_system_message(cli, model, chat):
    cli("read", model, "book.txt", "--system", "Be brief.")
    doc = ["--doc", "book"]
    (first, second, again), _ = chat("One?", "/save saved", "Two?", "/clear", "One?", flags=doc)
    assert (first["cached_tokens"], again["logprobs"]) == (STORED + 128, first["logprobs"])
    [warm], [cold] = (chat("/load saved", "Two?", flags=flags)[0] for flags in (doc, []))
    assert warm["logprobs"] == cold["logprobs"] == second["logprobs"]
    assert (warm["cached_tokens"] >= STORED, cold["cached_tokens"]) == (True, 0)

    [plain], _ = chat("/save other", "Hi")
    assert chat("/load other", "Hi", flags=doc)[0][0]["logprobs"] == plain["logprobs"]


@pytest.mark.parametrize("flags", [[], ["--context", "8K"]], ids=str)
def test_the_advice_for_a_context_that_it_was_not_read_with_works(cli, model, run, chat, flags):
    Path("long.txt").write_text("x" * 6800)
    cli("read", model, "book.txt", *flags)
    said = cli("run", model, "Who?", "--doc", "book", "-f", "long.txt", *BRIEF, status=2).err
    assert "store it again under another name with `farspan read`, and to both commands add" in said
    cli("read", model, "book.txt", "--name", "wide", *advice(said))
    assert "`farspan read`" in chat("/file long.txt", flags=["--doc", "book"])[1]
    _, full = chat("One?", "/file long.txt", "/save saved", flags=["--doc", "book"])
    assert "/load it in a new chat without --doc, where you add" in full
    if not flags:
        assert run(model, "--doc", "wide", "-f", "long.txt", *advice(said))["cached_tokens"] == STORED
        assert "error" not in chat("/load saved", "/file long.txt", flags=advice(full))[1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["Who?", "--doc", "other"], "--doc: given twice"), (["--tokens", "1,2"], "--doc"), ([], "is empty")],
)
def test_what_cannot_go_with_it_is_refused(cli, model, flags, cause):
    cli("read", model, "new/book.txt")
    assert cause in cli("run", model, "--doc", "book", "--no-stdin", *flags, status=2).err
