"""Stored documents in the server."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import urlsplit

import openai
import pytest
from serving import client_for, serving
from stored_documents import prose, traces, write

from farspan._documents.records import default_kv_dir
from farspan.serve.app import Guards

TEXT = prose(0, 560)  # With its question it fills no further page.
ONE, TWO = "first-key-of-the-server", "second-key-of-the-server"


def names(server, key):
    with client_for(f"http://127.0.0.1:{server.port}", key) as client:
        return [file.id for file in client.files.list()]


def cached(server, key, name):
    content = [{"type": "file", "file": {"file_id": name}}, {"type": "text", "text": "Who?"}]
    with client_for(f"http://127.0.0.1:{server.port}", key) as client:
        messages = [{"role": "user", "content": content}]
        answer = client.chat.completions.create(model="m", messages=messages, max_tokens=1)
    return answer.usage.prompt_tokens_details.cached_tokens


def test_a_server_lists_and_uses_its_models_documents(farspan, model, kv_dir, tmp_path):
    with serving(model, kv_dir=kv_dir) as server:
        assert names(server, "none") == []
        stored = farspan.read(write(tmp_path, "book.txt", TEXT), "--name", "my/book")
        file = server.client.files.retrieve("my/book")
        assert (file.id, file.filename, file.bytes, file.tokens) == (
            "my/book",
            "book.txt",
            560,
            stored["tokens"],
        )
        assert file.first_words.startswith(TEXT[:40])
        assert list(server.client.files.list()) == [file]
        assert cached(server, "none", "my/book") == 512
        farspan.remove("my/book")
        with pytest.raises(openai.NotFoundError, match="no file 'my/book'"):
            cached(server, "none", "my/book")

    farspan.read(tmp_path / "book.txt")
    twin = shutil.copytree(model, tmp_path / "twin")
    for folder, options in [(twin, {"kv_dir": kv_dir}), (model, {})]:
        with serving(folder, **options) as server:
            assert names(server, "none") == []


def test_a_source_names_a_stored_file_without_its_path(farspan, model, kv_dir, tmp_path):
    farspan.read(write(tmp_path, "book.txt", TEXT))
    content = [{"type": "file", "file": {"file_id": "book"}}, {"type": "text", "text": "Who?"}]
    with serving(model, kv_dir=kv_dir) as server:
        answer = server.client.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": content}],
            max_tokens=1,
            extra_body={"sources": 1},
        )
    assert [source["file"] for source in answer.choices[0].sources] == ["book.txt"]


def test_a_server_takes_a_documents_options_from_doc(farspan, cli, model, tmp_path):
    cli("read", model, write(tmp_path, "book.txt", TEXT), "--dtype", "float32", "--api-key", ONE)
    assert "for an API key" in cli("serve", model, "--doc", "book", status=2).err
    with serving(model, Guards([ONE]), kv_dir=default_kv_dir()) as server:
        assert "another dtype" in server.fetch("/v1/files/book", None, {"x-api-key": ONE}).text

    flags = ["--doc", "book", "--api-key", ONE, "--api-key", TWO, "--port", "0", "--threads", "1", "--json"]
    command = [sys.executable, "-m", "farspan", "serve", model, *flags, "--served-model-name", "m"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            server = SimpleNamespace(port=urlsplit(json.loads(process.stdout.readline())["url"]).port)
            assert cached(server, ONE, "book") == 512
        finally:
            process.terminate()


def test_every_api_takes_a_file_id(farspan, model, kv_dir, tmp_path):
    farspan.read(write(tmp_path, "book.txt", TEXT), "--api-key", ONE)
    responses = {"role": "user", "content": [{"type": "input_file", "file_id": "book"}]}
    anthropic = {
        "role": "user",
        "content": [{"type": "document", "source": {"type": "file", "file_id": "book"}}],
    }
    with serving(model, Guards([ONE]), kv_dir=kv_dir) as server:

        def usage(path, **body):
            return json.loads(server.fetch(path, {"model": "m", **body}, {"x-api-key": ONE}).text)["usage"]

        first = usage("/v1/responses", input=[responses], max_output_tokens=16)
        assert first["input_tokens_details"]["cached_tokens"] == 512
        assert usage("/v1/messages", messages=[anthropic], max_tokens=1)["cache_read_input_tokens"] == 512


def test_a_key_has_only_its_own_documents(farspan, model, kv_dir, tmp_path):
    farspan.read(write(tmp_path, "book.txt", TEXT), "--api-key", ONE)
    farspan.read(write(tmp_path, "open.txt", prose(1, 600)))
    assert traces(kv_dir, ONE) == []
    assert "for an API key" in farspan.ask("--doc", "book", status=2)

    with serving(model, Guards([ONE, TWO]), kv_dir=kv_dir) as server:
        assert server.fetch("/v1/files").status == 401
        assert (names(server, ONE), names(server, TWO)) == (["book"], [])
        assert cached(server, ONE, "book") == 512
        hidden, absent = (
            server.fetch(f"/v1/files/{name}", None, {"x-api-key": TWO}) for name in ("book", "none")
        )
        assert (hidden.status, json.loads(hidden.text.replace("book", "none"))) == (
            404,
            json.loads(absent.text),
        )
        with pytest.raises(openai.NotFoundError):
            cached(server, TWO, "book")
    with serving(model, Guards([ONE]), kv_dir=kv_dir) as server:
        assert names(server, ONE) == ["book", "open"]
        assert [cached(server, ONE, name) for name in ("book", "open")] == [512, 512]
    with serving(model, kv_dir=kv_dir) as server:
        assert names(server, "none") == ["open"]

    farspan.read(tmp_path / "book.txt", "--api-key", TWO)
    assert "give an id" in farspan.remove("book", status=2).err
    farspan.remove(next(row["id"] for row in farspan.rows() if row["name"] == "book"))
    farspan.remove("book")
    assert traces(kv_dir, TEXT) == []
