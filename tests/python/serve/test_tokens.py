"""/tokenize and /detokenize"""

import json

import pytest
from serving import HELLO, serving, wait_until
from text_models import START, with_tokenizer

from farspan.serve import model, tokens


def post(server, path, status=200, **body):
    response = server.fetch(path, body)
    assert response.status == status, response.text
    return json.loads(response.text)


def test_a_text_goes_there_and_back_in_both_engines_bodies(server):
    ids = server.llm.tokenizer.encode("ab é")
    assert post(server, "/tokenize", model="m", prompt="ab é", return_token_strs=True) == {
        "count": len(ids),
        "max_model_len": 4096,
        "tokens": ids,
        "token_strs": list(map(server.llm.tokenizer.vocabulary.piece, ids)),
    }
    pieces = post(server, "/tokenize", content="ab é", with_pieces=True)["tokens"]
    assert [(one["id"], one["piece"]) for one in pieces] == list(
        zip(ids, ["ab", " ", [0xC3], [0xA9]], strict=True)
    )
    assert post(server, "/detokenize", tokens=ids) == {"prompt": "ab é", "content": "ab é"}


def test_each_engine_has_its_own_default_for_special_tokens(tiny_model, tmp_path):
    folder = with_tokenizer(tiny_model, tmp_path, chat_template="{{ messages[0].content }}")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    start, text = {"SpecialToken": {"id": "s", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [start, text],
        "pair": [text],
        "special_tokens": {"s": {"id": "s", "ids": [START], "tokens": ["<|start|>"]}},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    chat = [{"role": "user", "content": "x"}]
    with serving(folder) as server:
        for body, has_start in [
            ({"prompt": "x"}, True),
            ({"prompt": "x", "add_special_tokens": False}, False),
            ({"content": "x"}, False),
            ({"content": "x", "add_special": True}, True),
            ({"messages": chat}, False),
            ({"messages": chat, "add_special_tokens": True}, True),
        ]:
            assert post(server, "/tokenize", **body)["tokens"] == [START] * has_start + [ord("x")], body


def test_messages_give_the_prompt_of_a_chat(server):
    body = {"messages": HELLO, "tools": [{"function": {"name": "f"}}], "reasoning_effort": "none"}
    chat = post(server, "/v1/chat/completions", **body, max_tokens=1, return_token_ids=True)
    ids = post(server, "/tokenize", **body)["tokens"]
    assert ids == chat["prompt_token_ids"] != post(server, "/tokenize", messages=HELLO)["tokens"]


def test_a_text_may_pass_the_context_but_not_the_limits(server, monkeypatch):
    assert post(server, "/tokenize", prompt="x" * 100_000)["count"] == 100_000
    wait_until(lambda: server.metrics()["farspan_request_bytes"] == 0)
    monkeypatch.setattr(model, "MAX_COUNTED_TOKENS", 5000)
    monkeypatch.setattr(tokens, "MAX_SPELLED_TOKENS", 10)
    assert "5000" in post(server, "/tokenize", 400, prompt="x" * 5001)["error"]["message"]
    assert (
        post(server, "/tokenize", 400, content="x" * 11, with_pieces=True)["error"]["param"] == "with_pieces"
    )
    assert post(server, "/detokenize", 400, tokens=[1] * 11)["error"]["param"] == "tokens"


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "prompt"),
        ("/tokenize", {"content": "a", "parse_special": False}, "parse_special"),
        ("/detokenize", {"tokens": [320]}, "tokens"),
        ("/detokenize", {"tokens": "a"}, "tokens"),
    ],
)
def test_a_bad_body_is_refused_by_name(server, path, body, param):
    assert post(server, path, 400, **body)["error"]["param"] == param
