"""Web pages, and the names that the server may be called by."""

import json

import pytest
from serving import serving

from farspan.serve.app import Guards

BODY = {"prompt": "a", "max_tokens": 1}
ROUTES = [
    ("/v1/completions", BODY),
    ("/v1/models", None),
    ("/health", None),
    ("/metrics", None),
    ("/x", None),
]


@pytest.mark.parametrize(
    ("header", "value"),
    [
        *(("Origin", origin) for origin in ("http://page.test", "null", "http://localhost:1", "")),
        *(("Host", host) for host in ("page.test:8000", "localhost.page.test", "127.0.0.1.page.test")),
    ],
)
def test_a_foreign_page_gets_403_on_every_route(server, header, value):
    before = server.llm.stats()["prompt_tokens"]
    for path, body in ROUTES:
        response = server.fetch(path, body, {header: value, "Content-Type": "text/plain"})
        assert response.status == 403
        assert f"--allowed-{header.lower()}s" in json.loads(response.text)["error"]["message"]
    assert server.llm.stats()["prompt_tokens"] == before


@pytest.mark.parametrize(
    "host", ["localhost", "LOCALHOST:9", "ui.localhost.", "[::1]:8000", "[::1]", "0.0.0.0:1"]
)
def test_this_machine_may_use_any_of_its_names(server, host):
    assert server.fetch("/health", None, {"Host": host}).status == 200
    assert server.fetch("/health", None, {"Host": host, "Origin": f"http://{host}"}).status == 200


def test_a_foreign_page_may_link_to_the_server_but_not_embed_it(server):
    for mode, status in [("navigate", 200), ("no-cors", 403)]:
        headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": mode}
        assert server.fetch("/health", None, headers).status == status


def test_allowed_names_and_pages(chat_model):
    guards = Guards(allowed_origins=["https://UI.test/"], allowed_hosts=["proxy.test"])
    with serving(chat_model, guards) as server:
        response = server.fetch(*ROUTES[0], {"Host": "Proxy.test:443", "Origin": "https://ui.test"})
        assert (response.status, response.getheader("access-control-allow-origin")) == (
            200,
            "https://ui.test",
        )
        assert server.fetch("/health", None, {"Host": "ui.test"}).status == 200
        assert server.fetch("/health", None, {"Host": "other.test"}).status == 403


def test_a_page_that_points_its_own_name_at_an_open_server_cannot_post(chat_model):
    with serving(chat_model, Guards(allowed_hosts=["*"])) as server:
        assert server.fetch(*ROUTES[0], {"Host": "page.test"}).status == 200
        assert server.fetch(*ROUTES[0], {"Host": "page.test", "Origin": "http://page.test"}).status == 403


def test_the_servers_own_page_may_post_under_a_name_that_no_other_page_can_take(chat_model):
    def status(server, host, **headers):
        headers = {"Host": host, "Origin": f"http://{host}", "x-api-key": "k"} | headers
        return server.fetch(*ROUTES[0], headers).status

    behind_tls = {"Origin": "https://proxy.test", "Sec-Fetch-Site": "same-origin"}
    with serving(chat_model, Guards(allowed_hosts=["*", "proxy.test"])) as server:
        assert status(server, "proxy.test:8000") == status(server, "192.0.2.7:8000") == 200
        assert status(server, "proxy.test", **behind_tls) == status(server, "localhost", **behind_tls) == 200
        assert status(server, "page.test") == status(server, "page.test", **behind_tls) == 403
        assert status(server, "proxy.test:8000", Origin="http://proxy.test:9000") == 403
        assert status(server, "proxy.test", **behind_tls | {"Sec-Fetch-Site": "same-site"}) == 403
    with serving(chat_model, Guards(api_keys=["k"], allowed_hosts=["*"])) as server:
        assert status(server, "any.test") == 200
        assert status(server, "any.test", Origin="http://page.test") == 403
        assert status(server, "any.test", **{"x-api-key": ""}) == 401


def test_the_pages_files_are_served_to_any_origin_but_only_under_an_allowed_name(server):
    for path in ("/", "/page/main.js"):
        response = server.fetch(path, None, {"Origin": "http://page.test"})
        assert (response.status, response.getheader("access-control-allow-origin")) == (200, None)
        assert response.getheader("cross-origin-resource-policy") == "same-origin"
        assert server.fetch(path, None, {"Host": "page.test"}).status == 403
