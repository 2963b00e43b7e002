"""Several API keys, and salts."""

import json

from checkpoints import random_tokens
from serving import serving

from farspan import LLM
from farspan.serve.app import ROUTES, Guards
from farspan.serve.keys import Keys, engine_salt

PROMPT = random_tokens(200)
TENANTS = [("one", ""), ("two", ""), ("one", "a"), ("one", "b"), ("two", "a")]


def cached(server, key, salt=""):
    body = {"prompt": PROMPT, "max_tokens": 1, "cache_salt": salt}
    response = server.fetch("/v1/completions", body, {"Authorization": f"Bearer {key}"})
    return json.loads(response.text)["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_keys_and_salts_keep_prefixes_apart_in_memory_and_on_disk(chat_model, tmp_path):
    with serving(chat_model, Guards(["one", "two"]), kv_dir=tmp_path) as server:
        assert [cached(server, *tenant) for tenant in TENANTS] == [0] * 5
        assert [cached(server, *tenant) for tenant in TENANTS] == [128] * 5
    with serving(chat_model, Guards(["three", "two", "one"]), kv_dir=tmp_path) as server:
        assert [cached(server, *tenant) for tenant in [("three", ""), ("three", "a"), ("two", "b")]] == [
            0
        ] * 3
        assert [cached(server, *tenant) for tenant in TENANTS] == [128] * 5
        assert server.llm.stats()["disk_bytes_read"] > 0


def test_no_salt_reaches_another_keys_prefixes(chat_model):
    key_id = Keys(["one", "two"]).identify({"x-api-key": "one"})
    with serving(chat_model, Guards(["one", "two"])) as server:
        cached(server, "one")
        assert [cached(server, "two", salt) for salt in ("one", key_id, engine_salt(key_id, ""))] == [0] * 3


def test_a_server_with_at_most_one_key_shares_the_librarys_prefixes(chat_model, tmp_path):
    with LLM(chat_model, threads=1, kv_dir=tmp_path) as llm:
        llm.generate([PROMPT], use_tqdm=False)
    for keys in ([], ["one"]):
        with serving(chat_model, Guards(keys), kv_dir=tmp_path) as server:
            assert (cached(server, "one"), cached(server, "one", f"salt {keys}")) == (128, 0)


def test_each_route_needs_a_key_in_either_header(chat_model):
    with serving(chat_model, Guards(["one", "two"])) as server:
        for path in ROUTES:
            for headers, status in [
                ({}, 401),
                ({"x-api-key": "three"}, 401),
                ({"x-api-key": "two"}, 400),
                ({"Authorization": "Bearer none", "x-api-key": "one"}, 400),
            ]:
                assert server.fetch(path, {}, headers).status == status, (path, headers)
        assert server.fetch("/models").status == 401
