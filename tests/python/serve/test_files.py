"""Files in the messages of each API."""

import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from document_files import encoded, file_part, pdf, word
from serving import HELLO, LOOPBACK, serving, wait_until

from farspan._documents.extractor import Extractor
from farspan.serve import extraction
from farspan.serve.app import Guards
from farspan.serve.model import ServedModel

REPORT = pdf("One", "", "Three")
WRITTEN = "==> r.pdf <==\n[page 1]\nOne\n\n[page 3]\nThree"
QUESTION = {"type": "text", "text": "Why?"}
CHAT = "/v1/chat/completions"


@pytest.fixture
def said(monkeypatch):
    """The contents of the last conversation that the server encoded."""
    contents, encode = [], ServedModel.encode_chat

    def encode_chat(model, chat, **options):
        contents[:] = [message["content"] for message in chat.messages]
        return encode(model, chat, **options)

    monkeypatch.setattr(ServedModel, "encode_chat", encode_chat)
    return contents


@pytest.fixture
def extractions(monkeypatch):
    """The files that a child process was given. It waits while `may_go` is clear."""

    class Contents(list):
        may_go = threading.Event()

    contents, read = Contents(), Extractor.read
    contents.may_go.set()

    def watched(extractor, format, content, *others, **options):
        contents.append(content)
        contents.may_go.wait(60)
        return read(extractor, format, content, *others, **options)

    monkeypatch.setattr(Extractor, "read", watched)
    yield contents
    contents.may_go.set()


def asking(*parts, **others):
    return {"messages": [{"role": "user", "content": list(parts)}], "max_tokens": 1, **others}


def block(**source):
    return {"type": "document", "title": "r.pdf", "source": source}


def test_chat_completions(server, said):
    parts = [
        file_part("r.pdf", REPORT, "application/pdf"),
        file_part("w.docx", word("Word")),
        file_part("t", b"caf\xe9\r\n", "text/plain;charset=cp1252"),
    ]
    response = server.client.chat.completions.with_raw_response.create(
        model="m", stream=True, **asking(*parts, QUESTION)
    )
    assert list(response.parse())[-1].choices[0].finish_reason
    assert said == [f"{WRITTEN}\n\n==> w.docx <==\nWord\n\n==> t <==\ncafé\n\nWhy?"]
    assert json.loads(response.headers["Farspan-Notes"]) == ["r.pdf has no text on 1 of its 3 pages: 2"]
    assert server.fetch("/tokenize", {"messages": asking(parts[0])["messages"]}).status == 200
    assert said == [WRITTEN]


def test_responses(server, said):
    file = {"type": "input_file", "filename": "r.pdf", "file_data": encoded(REPORT, "application/pdf")}
    items = [
        {"role": "user", "content": [file, {"type": "input_text", "text": "Why?"}]},
        {"type": "function_call", "call_id": "c", "name": "open", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [file]},
    ]
    response = server.client.responses.create(model="m", input=items, max_output_tokens=1)
    assert said == [f"{WRITTEN}\n\nWhy?", "", WRITTEN]
    counted = server.client.responses.input_tokens.count(model="m", input=items)
    assert counted.input_tokens == response.usage.input_tokens
    with pytest.raises(openai.BadRequestError, match=r"input\[0\].content\[0\].file_url .* no URL is opened"):
        link = {"type": "input_file", "file_url": f"http://127.0.0.1:{server.port}/health"}
        server.client.responses.create(model="m", input=[{"role": "user", "content": [link]}])


def test_anthropics_documents(server, said):
    def file(content):
        return block(type="base64", media_type="application/pdf", data=io.BytesIO(content))

    text = {"type": "document", "context": "Old", "source": {"type": "text", "data": "Plain"}}
    found = block(type="base64", media_type="application/pdf", data=encoded(REPORT))
    messages = [
        {"role": "user", "content": [file(REPORT), text, block(type="content", content=[QUESTION] * 2)]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "open", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [found]}]},
    ]
    url, http_client = f"http://127.0.0.1:{server.port}", anthropic.DefaultHttpxClient(**LOOPBACK)
    with anthropic.Anthropic(base_url=url, api_key="none", http_client=http_client) as client:
        client.messages.create(model="m", messages=messages, max_tokens=1)
        first = f"{WRITTEN}\n\nOld\n\n==> document <==\nPlain\n\n==> r.pdf <==\nWhy?\n\nWhy?"
        assert said == [first, "", WRITTEN]
        for bad, cause in [
            (file(pdf("")), "r.pdf has no text.* The PDF specified was not valid"),
            (block(type="url", url=f"{url}/health"), r"content\[0\].source is a URL"),
            (found | {"citations": {"enabled": True}}, "citations is not supported"),
        ]:
            with pytest.raises(anthropic.BadRequestError, match=cause):
                client.messages.create(model="m", **asking(bad))


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (file_part("a.pdf", pdf("Secret", encrypt="password"))["file"], "a.pdf is encrypted"),
        (file_part("a.txt", b"caf\xe9 noir")["file"], "charset=cp1252"),
        (file_part("a.txt", b"a", "text/plain;charset=rot13")["file"], "the charset of"),
        ({"file_data": __file__}, "no URL or path is opened"),
        ({"filename": __file__}, "file_data must be a string"),
        ({"filename": "a" * 2000, "file_data": ""}, "at most 1024 characters"),
        ({"file_id": "a", "file_data": "YQ=="}, "give only one"),
        ("a.pdf", "must be an object"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(server, file, cause):
    response = server.fetch(CHAT, asking(QUESTION, {"type": "file", "file": file}))
    error = json.loads(response.text)["error"]
    assert (response.status, error["param"]) == (400, "messages[0].content[1]")
    assert cause in error["message"]


def test_a_file_is_extracted_once_for_each_key_and_salt(chat_model, extractions, monkeypatch):
    def count(key, content=REPORT, **others):
        parts = [file_part(name, content) for name in ("a.pdf", "b.pdf")]
        assert server.fetch(CHAT, asking(*parts, **others), {"x-api-key": key}).status == 200
        return len(extractions)

    with serving(chat_model, Guards(["one", "two"])) as server:
        assert [count("one"), count("one"), count("two"), count("one", cache_salt="s")] == [1, 1, 2, 3]
        monkeypatch.setattr(extraction, "MAX_REMEMBERED_BYTES", 2000)
        assert [count("one", pdf("Other")), count("one")] == [4, 5]


def test_slow_files_delay_only_other_new_files(server, extractions):
    known = asking(file_part("r.pdf", REPORT))
    server.fetch(CHAT, known)
    extractions.clear(), extractions.may_go.clear()
    with ThreadPoolExecutor() as threads:
        slow = [
            threads.submit(server.fetch, CHAT, asking(file_part("s.pdf", pdf(f"Slow {number}"))))
            for number in range(extraction.MAX_EXTRACTIONS)
        ]
        wait_until(lambda: len(extractions) == len(slow))
        for body in (known, asking(file_part("a.txt", b"Plain")), {"messages": HELLO, "max_tokens": 1}):
            assert server.fetch(CHAT, body).status == 200
        assert server.metrics()["farspan_request_bytes"] > 0 and not any(one.done() for one in slow)
        extractions.may_go.set()
        assert {one.result().status for one in slow} == {200}


def test_a_requests_files_have_limits(chat_model, monkeypatch):
    monkeypatch.setattr("farspan.serve.intake.MIN_UNICODE_LIMIT", 0)
    monkeypatch.setattr("farspan.serve.attachments.MAX_FILES", 3)
    part = file_part("a.pdf", pdf("word " * 10 + "\n", *["A line of some length\n" * 40] * 4))
    with serving(chat_model, Guards(max_body=32_000)) as server:
        response = server.fetch(CHAT, asking(*[part] * 3))
        assert response.status == 413 and "a.pdf brings the text of the files over" in response.text
        assert "over the limit of 3 files" in server.fetch(CHAT, asking(*[file_part("a", b"a")] * 4)).text
        monkeypatch.setattr(extraction, "MAX_SECONDS", 0)
        assert "b.pdf takes longer" in server.fetch(CHAT, asking(file_part("b.pdf", REPORT))).text
