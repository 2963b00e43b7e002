"""The page at /, in Chromium. Each visit also checks that no script fails and no request goes elsewhere."""

import contextlib
import http.client
import http.server
import json
import re
import threading

import pytest
from browsing import chromium, visiting
from checkpoints import edit_json
from playwright.sync_api import expect
from serving import held_at, saying, serving, wait_until

from farspan.serve.app import Guards

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><b>bold &amp; **not**"
REASONING, ANSWER = f"Hm. {MARKUP}", f"Yes. {MARKUP} <script>alert(2)</script>"
STEP = 256  # tokens, which here are bytes


def lines(word, count=40):
    return "".join(f"Line {number} tells of the {word}.\n" for number in range(1, count + 1))


def url_of(server, host="127.0.0.1"):
    return f"http://{host}:{server.port}/"


def outline(request):
    """Each message as the names of its files and its texts."""

    def name(part):
        return part.get("text") or part["file"].get("filename") or part["file"]["file_id"]

    contents = [message["content"] for message in request["messages"]]
    return [one if isinstance(one, str) else list(map(name, one)) for one in contents]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saying(tmp_path_factory.mktemp("model"), ["<think>", REASONING, "</think>", ANSWER])


@pytest.fixture(scope="module")
def server(model):
    with serving(model, Guards(max_body=2**20), max_num_batched_tokens=STEP) as server:
        yield server


@pytest.fixture
def visit(browser, server):
    with visiting(browser, url_of(server)) as visit:
        expect(visit["#model"]).to_have_text("m")
        yield visit


def test_the_page_needs_no_key_and_is_confined(model):
    with serving(model, Guards(api_keys=["k"])) as server:
        page = server.fetch("/")
        policy = dict(one.split(" ", 1) for one in page.getheader("content-security-policy").split("; "))
        assert set(policy.values()) == {"'none'", "'self'", "'script'"}
        assert policy["default-src"] == policy["frame-ancestors"] == policy["trusted-types"] == "'none'"
        for path in re.findall(r'(?:src|href)="([^"]*)"', page.text):
            assert server.fetch(f"/{path}").status == 200
        assert server.fetch("/page/files.py").status == server.fetch("/page/../files.py").status == 404


def test_dropped_documents_are_read_at_once_with_the_time_left_and_the_question_finds_them_cached(
    visit, server
):
    text = lines("river", 60)
    with held_at(server.llm, 4 * STEP):
        visit.drop({"river.txt": text})
        expect(visit["#progress-text"]).to_have_text(re.compile(r"Reading: 1,024 of 1,\d{3} tokens"))
        expect(visit["#time-left"]).to_have_text(re.compile(r"about \d+ s left|almost done"))
        assert 0.5 < float(visit.page.get_by_role("progressbar").get_attribute("value")) < 0.7
        visit.expect_states("Reading…")
    visit.expect_states("Ready")
    expect(visit["#progress"]).to_be_hidden()

    before = server.llm.stats()["cached_tokens"]
    visit.ask("Which?")
    assert server.llm.stats()["cached_tokens"] - before >= len(text) // STEP * STEP
    expect(visit["#context"]).to_have_text(re.compile(r"Context: 1,\d{3} of 4,096 tokens"))


def test_the_time_left_is_in_words_and_counts_down_between_reports(visit):
    visit.page.clock.install(time=0)
    visit.page.clock.pause_at(3600)
    show = """async (left) => (await import("./page/progress.js"))
        .showProgress({processed: 1, total: 2, time_left_ms: left})"""
    for left, words in [(None, ""), (7_500_000, "about 2 h 5 min left"), (600_000, "about 10 min left")]:
        visit.page.evaluate(show, left)
        expect(visit["#time-left"]).to_have_text(words)
    visit.page.clock.run_for(560_000)
    expect(visit["#time-left"]).to_have_text("about 40 s left")
    visit.page.clock.run_for(60_000)
    expect(visit["#time-left"]).to_have_text("almost done")


def test_documents_stay_in_the_turn_at_which_they_were_added(visit, tmp_path):
    (tmp_path / "a.txt").write_text("First.")
    with visit.page.expect_file_chooser() as chooser:
        visit["#choose"].press("Enter")
    chooser.value.set_files(tmp_path / "a.txt")
    visit.expect_states("Ready")
    visit.ask("One?")
    visit.drop({"b.txt": "Second.", "c.txt": "Third."})
    visit.drop({"b.txt": "Second."})
    visit.expect_states("Ready", "Ready", "Ready")
    visit.ask("Two?")
    assert outline(visit.posts[-1]) == [["a.txt", "One?"], ANSWER, ["b.txt", "c.txt", "Two?"]]

    visit.button("Remove b.txt").click()
    visit.button("New chat").click()
    visit.expect_states("Ready", "Ready")
    visit.ask("Three?")
    assert outline(visit.posts[-1]) == [["a.txt", "c.txt", "Three?"]]
    expect(visit["article"]).to_have_count(1)


def test_a_question_waits_for_the_reading_and_a_later_document_for_the_answer(visit, server):
    with held_at(server.llm, STEP) as reached:
        visit.drop({"hill.txt": lines("hill")})
        visit.send("Early?")
        expect(visit[".question"]).to_have_text("Early?")
        visit.drop({"late.txt": "Late."})
        visit.expect_states("Reading…", "Not read yet")
        assert reached.wait(60)
    visit.expect_states("Ready", "Ready")
    asked = ["hill.txt", "Early?"]
    assert list(map(outline, visit.posts)) == [[["hill.txt"]], [asked], [asked, ANSWER, ["late.txt"]]]


def test_a_refused_file_is_named_before_any_question_and_the_others_are_read(visit):
    visit.drop({"a.txt": "Fine.", "broken.pdf": b"%PDF-1.7 and no more", "c.txt": "Fine too."})
    visit.expect_states("Ready", re.compile(r"^broken\.pdf"), "Ready")
    visit.ask("And?")
    assert outline(visit.posts[-1]) == [["a.txt", "c.txt", "And?"]]


def test_a_question_comes_back_if_a_file_that_it_was_meant_for_is_refused(visit):
    held = []
    visit.page.route("**/completions", lambda route: held.append(route), times=1)
    with visit.page.expect_request("**/completions"):
        visit.drop({"broken.pdf": b"%PDF-1.7 and no more", "a.txt": "Fine."})
    visit.send("What is in it?")
    expect(visit[".question"]).to_be_visible()
    held[0].continue_()
    visit.expect_states(re.compile(r"^broken\.pdf"), "Ready")
    expect(visit["#question"]).to_have_value("What is in it?")
    expect(visit["article"]).to_have_count(0)


@pytest.mark.parametrize(
    ("size", "words"), [(5000, "maximum context length is 4096 tokens"), (2**23, "--max-body")]
)
def test_a_document_that_is_too_long_says_so_before_any_question(visit, tmp_path, size, words):
    (tmp_path / "long.txt").write_text("x" * size)
    visit["#files"].set_input_files(tmp_path / "long.txt")
    expect(visit["#problem"]).to_contain_text(words)
    visit.expect_states("Not read yet")
    visit.button("Remove long.txt").click()
    expect(visit["#problem"]).to_be_hidden()
    expect(visit.ask("Now?").locator(".answer")).to_have_text(ANSWER)


def test_a_text_file_may_have_another_encoding(visit):
    files = {"old.txt": "Un café crème.".encode("cp1252")}
    visit.drop(files)
    visit.expect_states(re.compile(r"^old\.txt"))
    visit["#options summary"].click()
    visit["#encoding"].fill("cp1252")
    visit.drop(files)
    visit.expect_states("Ready")
    turn = visit.ask("What?")
    turn.locator(".sources button").click()
    expect(turn.locator(".passage")).to_have_text("Un café crème.")


def test_reasoning_is_folded_and_all_that_is_said_stays_text(visit):
    visit.drop({f"{MARKUP}.txt": MARKUP, f"{MARKUP}.pdf": b"%PDF-1.7 and no more"})
    visit.expect_states("Ready", re.compile(f"^{re.escape(MARKUP)}"))
    expect(visit["#problem-text"]).to_contain_text(MARKUP)
    turn = visit.ask(MARKUP)
    expect(turn.locator(".question")).to_have_text(MARKUP)
    expect(turn.locator(".answer")).to_have_text(ANSWER)
    expect(turn.get_by_text(REASONING)).to_be_hidden()
    turn.get_by_text("Reasoning", exact=True).click()
    expect(turn.get_by_text(REASONING)).to_be_visible()
    turn.get_by_role("button", name=f"{MARKUP}.txt line 1").click()
    expect(turn.locator(".passage")).to_have_text(MARKUP)
    expect(visit["body :is(b, script, img[src=x])"]).to_have_count(0)


def test_an_answer_streams_and_stop_keeps_what_came(visit, server):
    prompt = json.loads(server.fetch("/tokenize", {"messages": [{"role": "user", "content": "Go"}]}).text)[
        "count"
    ]
    with held_at(server.llm, prompt + 3):
        visit.send("Go")
        expect(visit[".answer"]).to_have_text(ANSWER)
        visit.send("Next")
        visit.button("Stop").click()
        expect(visit[".ending"]).to_have_text("Stopped.")
        expect(visit["#question"]).to_be_focused()
        expect(visit["#question"]).to_have_value("Next")
    wait_until(lambda: server.metrics().get("farspan_responses_total 499"))
    visit.ask("Next")
    assert outline(visit.posts[-1]) == [["Go"], ANSWER, ["Next"]]


def test_stop_ends_the_reading_and_gives_the_question_back(visit, server):
    with held_at(server.llm, STEP):
        visit.drop({"lake.txt": lines("lake")})
        visit.send("Deep?")
        visit["#question"].fill("And wide?")
        visit.button("Stop").click()
        expect(visit["#question"]).to_have_value("Deep?\n\nAnd wide?")
        visit.expect_states("Not read yet")
    visit.ask("Deep?")
    visit.expect_states("Ready")


def test_an_error_is_in_the_servers_words_and_nothing_typed_is_lost(visit):
    visit["#options summary"].click()
    visit["#temperature"].fill("-1")
    with visit.page.expect_response("**/completions") as refusal:
        visit.send("A long\nquestion")
    expect(visit["#problem-text"]).to_have_text(refusal.value.json()["error"]["message"])
    expect(visit["#question"]).to_have_value("A long\nquestion")

    visit["#temperature"].fill("")
    visit.page.context.set_offline(True)
    visit.button("Try again").click()
    expect(visit["#problem-text"]).to_have_text("The server cannot be reached.")
    visit.page.context.set_offline(False)
    visit.button("Try again").click()
    expect(visit[".answer"]).to_have_text(ANSWER)
    expect(visit["#problem"]).to_be_hidden()


@pytest.mark.parametrize(
    ("end", "words"),
    [
        ('data: {"error": {"message": "it failed"}}\n\n', "it failed"),
        ("", "The connection to the server was lost."),
    ],
)
def test_an_answer_that_breaks_off_says_so(visit, end, words):
    stream = ': keep-alive\n\ndata: {"choices": [{"delta": {"content": "Half"}}]}\n\n' + end
    visit.page.route("**/completions", lambda route: route.fulfill(body=stream))
    turn = visit.ask("Well?")
    expect(turn.locator(".answer")).to_have_text("Half")
    expect(turn.locator(".ending")).to_contain_text("cut off by an error")
    expect(visit["#problem"]).to_have_text(words, use_inner_text=True)


def test_the_model_is_greedy_unless_it_or_the_user_asks_to_sample(browser, visit, tmp_path):
    visit.ask("One?")
    visit["#options summary"].click()
    visit["#temperature"].fill("0.5")
    visit.ask("Two?")
    assert [post["temperature"] for post in visit.posts] == [0, 0.5]

    with edit_json(saying(tmp_path, ["One", "Two"]) / "generation_config.json") as config:
        config.update(do_sample=True, max_new_tokens=1)
    with serving(tmp_path) as server, visiting(browser, url_of(server)) as other:
        expect(other["#model"]).to_have_text("m")
        expect(other.ask("One?").locator(".ending")).to_contain_text("limit on its length")
        assert "temperature" not in other.posts[0]


def test_the_page_asks_for_the_key_and_keeps_it_out_of_urls(browser, model):
    key = "sésame-鍵"
    # These are the guards of --host 0.0.0.0.
    guards = Guards(api_keys=[key], allowed_hosts=["*"])
    with serving(model, guards) as server, visiting(browser, url_of(server, "box.test")) as visit:
        expect(visit["#key"]).to_be_focused()
        expect(visit["#key-problem"]).to_be_empty()
        visit.give_key("guess")
        expect(visit["#key-problem"]).to_contain_text("the API key is missing or wrong")
        visit.give_key(key)
        expect(visit["#key-dialog"]).to_be_hidden()
        visit.page.reload()
        expect(visit.ask("Open?").locator(".answer")).to_have_text(ANSWER)
        assert not any("?" in request.url or "same-" in request.url for request in visit.requests)
        assert visit.page.url == url_of(server, "box.test")
        assert visit.page.context.storage_state() == {"cookies": [], "origins": []}


def test_a_key_picks_among_its_own_stored_documents(browser, model, cli, tmp_path):
    (tmp_path / "river.txt").write_text(text := lines("river"))
    read = ["read", model, tmp_path / "river.txt", "--kv-dir", tmp_path / "kv", "--threads", 1, "--json"]
    stored = json.loads(cli(*read, "--name", MARKUP, "--system", "Be brief.", "--api-key", "one").out)
    cli(*read, "--name", "wide", "--dtype", "float32", "--api-key", "two")
    with (
        serving(model, Guards(api_keys=["one", "two"]), kv_dir=tmp_path / "kv") as server,
        visiting(browser, url_of(server)) as visit,
    ):
        visit.give_key("one")
        expect(visit["#stored option"]).to_have_text(["None", f"{MARKUP} ({stored['tokens']:,} tokens)"])
        visit["#stored"].select_option(MARKUP)
        visit.expect_states("Ready")
        assert server.llm.stats()["cached_tokens"] == stored["tokens"] // 128 * 128
        turn = visit.ask("Which?")
        assert outline(visit.posts[-1]) == ["Be brief.", [MARKUP, "Which?"]]
        turn.locator(".sources button").first.click()
        assert turn.locator(".passage").text_content().strip() in text

        visit["#options summary"].click()
        visit.button("Change the API key").click()
        visit.give_key("two")
        expect(visit["#stored option"]).to_have_text(["None", re.compile("^wide")])
        visit.expect_states()
        visit["#stored"].select_option("wide")
        expect(visit["#stored-remark"]).to_contain_text("another dtype")


def test_under_a_name_that_is_not_trusted_the_page_loads_and_says_what_to_do(browser, model):
    with (
        serving(model, Guards(allowed_hosts=["*"])) as server,
        visiting(browser, url_of(server, "box.test")) as visit,
    ):
        visit.send("Hello?")
        expect(visit["#problem"]).to_contain_text("start the server with --allowed-origins")


@contextlib.contextmanager
def proxy(port, prefix):
    """Serves a server under a path, and passes its own public name on. Gives its port."""

    class Forward(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as upstream:
                upstream.request(self.command, self.path.removeprefix(prefix), body, dict(self.headers))
                response = upstream.getresponse()
                self.send_response_only(response.status)
                for name, value in response.getheaders():
                    if name != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(response.read())

        do_POST = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Forward) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def test_behind_a_proxy_with_a_path_prefix(browser, model):
    with (
        serving(model, Guards(allowed_hosts=["proxy.test"])) as server,
        proxy(server.port, "/tools/llm") as port,
        visiting(browser, f"http://proxy.test:{port}/tools/llm/") as visit,
    ):
        visit.drop({"a.txt": "Fine."})
        visit.expect_states("Ready")
        expect(visit.ask("There?").locator(".answer")).to_have_text(ANSWER)


def test_on_a_phone_in_the_dark_by_keyboard(browser, server):
    options = {"viewport": {"width": 320, "height": 640}, "color_scheme": "dark"}
    with visiting(browser, url_of(server), **options) as visit:
        visit.drop({"n" * 200 + ".txt": "w" * 300})
        visit.expect_states("Ready")
        keyboard = visit.page.keyboard
        keyboard.type("One")
        keyboard.press("Shift+Enter")
        keyboard.type("two")
        keyboard.press("Enter")
        expect(visit["#announcement"]).to_have_text(ANSWER)
        assert outline(visit.posts[-1])[0][-1] == "One\ntwo"
        keyboard.press("Shift+Tab")
        keyboard.press("Enter")
        expect(visit.page.get_by_role("button", expanded=True)).to_be_focused()
        expect(visit[".passage"]).to_be_in_viewport()
        assert visit.page.evaluate("document.documentElement.scrollWidth") == 320
        expect(visit["body"]).to_have_css("background-color", "rgb(23, 25, 27)")
