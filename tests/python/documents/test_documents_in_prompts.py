"""Documents in a message, from Python and from the command line."""

import json
from pathlib import Path

import pytest
from document_files import file_part, pdf
from text_models import with_tokenizer

from farspan import LLM, Document, SamplingParams, Tokenizer, read_documents
from farspan._documents.document import with_documents

QUESTION = {"type": "text", "text": "Why?"}


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    return with_tokenizer(tiny_model, tmp_path_factory.mktemp("text_model"))


def asking(content):
    return [{"role": "user", "content": content}]


def test_documents_and_file_parts_are_written_out_and_listed(model):
    tokenizer = Tokenizer(model)
    documents = [Document("a <|end|>", "One <|start|>"), Document("b.pdf", "Two", (0,), has_lines=False)]
    prompt = tokenizer.apply_chat_template(asking([documents[0], file_part("b.pdf", pdf("Two")), QUESTION]))
    assert prompt == tokenizer.apply_chat_template(asking(with_documents(documents, "Why?")))
    assert prompt.documents == documents
    assert prompt.count(tokenizer.convert_tokens_to_ids("<|end|>")) == 1


def test_text_parts_around_a_document_keep_their_places(model):
    content = [QUESTION, QUESTION, Document("a", "One"), QUESTION]
    assert "Why?\nWhy?\n\n==> a <==\nOne\n\nWhy?" in Tokenizer(model).apply_chat_template(
        asking(content), tokenize=False
    )


@pytest.mark.parametrize(
    ("part", "error", "message"),
    [
        (
            {"type": "file", "file": {"file_data": __file__}},
            ValueError,
            "file_data must be .* no URL or path",
        ),
        ({"type": "file", "file": {"file_id": "book"}}, ValueError, "only the server"),
        (file_part("a.doc", b"\0"), OSError, "^a.doc is in a format"),
        ({"type": "image_url", "image_url": {"url": "x"}}, ValueError, "an image"),
    ],
)
def test_a_bad_part_is_refused(model, part, error, message):
    with pytest.raises(error, match=message):
        Tokenizer(model).apply_chat_template(asking([Document("a", "One"), part]))


def test_a_document_is_no_variable_of_the_template(model):
    with pytest.raises(ValueError, match="put a Document in a message's content"):
        Tokenizer(model).apply_chat_template(asking("Why?"), documents=[Document("a", "One")])


def test_the_command_asks_what_python_does(cli, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes").mkdir()
    Path("notes/a.txt").write_text("Café", encoding="cp1252")
    Path("notes/.hidden").touch()
    Path("b.pdf").write_bytes(pdf("One", ""))
    documents = read_documents(["notes/*", "b.pdf"], encoding="cp1252")
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
    with LLM(model, threads=1) as llm:
        [expected] = llm.chat(asking([*documents, QUESTION]), params, use_tqdm=False)
    flags = ["--encoding", "cp1252", "--json", "--quiet", "--max-tokens", 2, "--logprobs", 0, "--threads", 1]
    shown = cli("run", model, "-f", "notes", "./**/*", "Why?", *flags)
    assert json.loads(shown.out)["logprobs"] == json.loads(json.dumps(expected))["logprobs"]
    assert shown.err.splitlines() == [
        "farspan: skipped 1 hidden (.hidden)",
        "farspan: b.pdf has no text on 1 of its 2 pages: 2",
    ]
