"""The page in Chromium. Set PATCHKILN_SCREENSHOTS to a folder to keep a picture of each view."""

import json
import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.common.exceptions import WebDriverException
from selenium.webdriver.common.by import By

from patchkiln.queue.store import key
from tests.cluster import create, update
from tests.server.support import reach, unique
from tests.support import make_repo, until

MARKUP = "<img src=x onerror=\"document.title='taken'\">"
REPORT = (
    '<testsuite><testcase classname="cart" name="test_&lt;b&gt;total">'
    '<failure message="assert 18 == 20 &lt;img src=x&gt;"/></testcase></testsuite>'
)
FILES = {
    "a.txt": "one\ntwo\nthree\n",
    "say.txt": f"\x1b[31m{MARKUP}\x1b[0m </pre><script>document.title='taken'</script>\n",
    "passed.xml": '<testsuite><testcase classname="cart" name="test_total"/></testsuite>',
    "failed.xml": REPORT,
    "check.sh": "cat say.txt; [ ! -e slow ] || sleep 100\n"
    'if [ -e bad ]; then cat failed.xml > "$PATCHKILN_REPORT"; exit 1; fi; cat passed.xml > "$PATCHKILN_REPORT"\n',
    "patchkiln.toml": 'warm = []\n[checks.tests]\nrun = "sh check.sh"\nreport = "junit"\n',
}


class Page:
    def __init__(self, driver):
        self.driver = driver

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def shows(self, selector, text):
        def showing():
            try:
                return text in self.find(selector).text
            except WebDriverException:  # not there yet, or the page is loading again
                return False

        until(showing)

    def look(self, view):
        """Nothing that a job wrote has become markup, and the policy has blocked nothing of ours."""
        assert self.driver.title.endswith("Patchkiln")
        assert not self.driver.find_elements(By.CSS_SELECTOR, "main :is(img, script, .failure b)")
        assert not [entry for entry in self.driver.get_log("browser") if entry["source"] in ("security", "javascript")]
        for scheme in ("dark", "light") if (folder := os.environ.get("PATCHKILN_SCREENSHOTS")) else ():
            features = [{"name": "prefers-color-scheme", "value": scheme}]
            self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
            self.driver.save_screenshot(Path(folder) / f"{view}-{scheme}.png")


@pytest.fixture(scope="module")
def page(service):
    chromium, chromedriver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and chromedriver):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the page's tests need chromium and chromium-driver")
    make_repo(service.repos["checked"], FILES)
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    for argument in ("--headless", "--no-sandbox", "--disable-gpu", "--window-size=1160,1100", only_loopback):
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(chromedriver)) as driver:
        yield Page(driver)


@pytest.fixture
def reviewer(service, page):
    name = unique("ann")
    service.token(name, repos=["checked"])
    page.driver.get(service.tokens.new_link(name, service.url))
    return name


def test_from_the_sign_in_form_through_an_approval(service, page):
    path = f"{MARKUP.replace(chr(34), '')}.txt"
    calls = [update("a.txt", "two", f"{MARKUP}\u202e"), create(path)]
    job = service.client(repos=["checked"]).submit("checked", calls, message=MARKUP, require_approval=True)
    candidate = reach(job, "awaiting_approval").approval.candidate

    page.driver.get(f"{service.url}/jobs/{job.id}")
    page.look("sign-in")
    page.find("[name=token]").send_keys(service.token(name := unique("ann"), repos=["checked"]), "\n")
    page.shows("h1", MARKUP)
    page.shows("#diff", path)
    page.shows("#diff", f"+{MARKUP}\u27e8U+202E\u27e9")
    page.shows("#calls", path)
    colours = {page.find(f".diff .{kind}").value_of_css_property("background-color") for kind in ("add", "del", "same")}
    assert len(colours) == 3
    page.look("approval")

    page.find(".brand").click()
    page.shows("#workers", "checked")
    page.look("queue")
    page.find("#awaiting a").click()
    page.shows("#approval", "needs approval")
    page.find("[name=note]").send_keys("Looks right")
    page.find("#approve").click()
    page.shows(".heading .badge", "committed")
    page.shows("#time", "land")
    page.look("committed")
    result = job.status()
    assert (result.commit, result.approval.by, result.approval.note) == (candidate, name, "Looks right")


def test_failed_tests_and_their_log(service, page, reviewer):
    job = service.direct.submit("checked", [create("bad")])
    assert job.result(120).reason == "checks_failed"
    page.driver.get(f"{service.url}/jobs/{job.id}")
    page.shows(".failure", "test_<b>total")
    page.shows(".failure", "assert 18 == 20 <img src=x>")
    page.shows("#checks .log", f"{MARKUP} </pre><script>")
    page.look("rejected")


def test_the_live_log_until_a_cancel(service, page, reviewer):
    job = service.direct.submit("checked", [create("slow")])
    page.driver.get(f"{service.url}/jobs/{job.id}")
    page.shows("#live", f"{MARKUP} </pre><script>")
    page.look("running")
    job.cancel()
    page.shows(".heading .badge", "cancelled")


def test_a_sender_can_deny_its_job_but_not_approve_it(service, page):
    job, _ = service.waiting_job(service.client(name := unique("bot")))
    page.driver.get(service.tokens.new_link(name, service.url))
    page.driver.get(f"{service.url}/jobs/{job.id}")
    page.shows("#approval", "another must approve")
    assert not page.driver.find_elements(By.ID, "approve")
    page.look("own")
    page.find("#deny").click()
    page.shows("#summary", f"{name} denied")
    page.driver.get(f"{service.url}/jobs/unknown")
    page.shows("h1", "Not found")
    page.look("not-found")


def test_filtering_the_queue_and_unfolding_a_draft(service, page, reviewer):
    draft, branch = service.direct.draft("checked"), unique()
    draft.apply([create("x.txt")])
    draft.land(branch=branch, message=f"{MARKUP}\u202e")
    page.driver.get(service.url)
    page.shows("#jobs tbody tr", f"{MARKUP}\u27e8U+202E\u27e9")
    page.shows("#jobs .draft", "3 steps")
    page.find("[name=since]").send_keys("1 hour ago")
    page.find("[name=branch]").send_keys(branch, "\n")
    page.shows(".filters", "Clear")
    assert len(page.driver.find_elements(By.CSS_SELECTOR, "#jobs tbody tr")) == 1
    page.look("filtered")
    page.driver.get(page.find("#jobs .draft").get_attribute("href"))
    page.shows("#jobs h2", f"Steps of draft {draft.id[:8]}")
    assert len(page.driver.find_elements(By.CSS_SELECTOR, "#jobs tbody tr")) == 3
    page.look("steps")


@pytest.mark.extended
def test_open_pages_learn_that_there_is_no_worker(lone_server, page):
    server = lone_server
    server.token("ann")
    page.driver.get(server.tokens.new_link("ann", server.url))
    page.find("[name=branch]").send_keys("half typed")
    page.find("h1").click()
    job = server.direct.submit("shop", [create("x")], message="Add x")
    page.shows("#jobs tbody", "Add x")
    assert page.find("[name=branch]").get_attribute("value") == "half typed"

    server.store.redis.hset(
        key("workers"), "w", json.dumps({"name": "w", "slots": 1, "entries": ["shop"], "seen": 1e10})
    )
    page.driver.get(f"{server.url}/jobs/{job.id[:8]}")
    page.shows("#waiting", "free slot")
    server.store.redis.delete(key("workers"))
    page.shows("#waiting", "Waiting for a worker")
    page.look("waiting")
    page.driver.get(server.url)
    page.shows("#no-worker", "No worker is running")
    page.shows("#jobs tbody", "waits for worker")
    page.look("no-worker")
