"""The server's page in Chromium, used as a person would."""

import base64
import contextlib
import os
from dataclasses import dataclass, field

from playwright.sync_api import Page, expect, sync_playwright

SYSTEM_CHROMIUM = "/usr/bin/chromium"
PATIENCE_MS = 15_000

_TRANSFER = """files => {
  const transfer = new DataTransfer();
  for (const [name, data] of files) {
    const bytes = Uint8Array.from(atob(data), c => c.charCodeAt(0));
    transfer.items.add(new File([bytes], name, {lastModified: 1}));
  }
  return transfer;
}"""


@contextlib.contextmanager
def chromium():
    """The system's, or else Playwright's own. No name resolves but those under .test, which are loopback."""
    expect.set_options(timeout=PATIENCE_MS)
    rules = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    path = SYSTEM_CHROMIUM if os.path.exists(SYSTEM_CHROMIUM) else None
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=[rules, "--no-proxy-server"])
        with contextlib.closing(browser):
            yield browser


@dataclass
class Visit:
    page: Page
    requests: list = field(default_factory=list)

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def drop(self, files):
        """`files` has text or bytes by name."""
        encoded = [
            [name, base64.b64encode(data.encode() if isinstance(data, str) else data).decode()]
            for name, data in files.items()
        ]
        transfer = self.page.evaluate_handle(_TRANSFER, encoded)
        self.page.dispatch_event("main", "drop", {"dataTransfer": transfer})

    def expect_states(self, *states):
        expect(self["#documents .state"]).to_have_text(list(states))

    def send(self, question):
        self["#question"].fill(question)
        self["#question"].press("Enter")

    def ask(self, question):
        """Returns the turn, once it has ended."""
        turns = self["article"].count()
        self.send(question)
        turn = self["article:not([aria-busy])"].nth(turns)
        expect(turn).to_be_visible()
        return turn

    def give_key(self, key):
        self["#key"].fill(key)
        self["#key"].press("Enter")

    @property
    def posts(self):
        return [request.post_data_json for request in self.requests if request.method == "POST"]


@contextlib.contextmanager
def visiting(browser, url, **options):
    """It fails if a script throws, the page breaks its own policy, or a request is not below `url`."""
    faults = []
    with browser.new_context(**options) as context:
        context.set_default_timeout(PATIENCE_MS)
        visit = Visit(context.new_page())
        context.on("request", lambda request: visit.requests.append(request))
        visit.page.on("pageerror", lambda error: faults.append(error.message))
        # Chromium logs each refusal of the server's too.
        visit.page.on(
            "console",
            lambda line: line.type != "error" or "Failed to load" in line.text or faults.append(line.text),
        )
        visit.page.goto(url)
        yield visit
    assert not faults, faults
    strays = [request.url for request in visit.requests if not request.url.startswith(url)]
    assert not strays, strays
