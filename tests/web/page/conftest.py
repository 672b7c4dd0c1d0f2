"""One Chromium process for all tests of the review page."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from utl.data.manifest import read_manifest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

expect.set_options(timeout=60_000)


@pytest.fixture(scope="package")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def open_page(browser):
    """Return a function that opens a tab. Script errors and external requests fail the test."""
    context = browser.new_context()
    errors = []

    def open_view(client, view=""):
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        allowed_prefixes = (client.url.rstrip("/"), "data:")
        page.on(
            "request",
            lambda request: request.url.startswith(allowed_prefixes) or errors.append(request.url),
        )
        page.goto(f"{client.url}#{view}")
        return page

    yield open_view
    context.close()
    assert not errors


@pytest.fixture
def client(start_review, model_path, review_directory):
    return start_review(model_path, review_directory)


@pytest.fixture
def page(open_page, client):
    """A tab on the view of all 30 undecided images."""
    page = open_page(client, "all")
    expect_tiles(page, 30)
    return page


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def open_view(page, view):
    page.evaluate("view => { location.hash = view; }", view)
    expect(page.locator(f"nav a[href='#{view}']")).to_have_attribute("aria-current", "page")


def request_refresh(page):
    """Make the page poll now, as it does when its window gets the focus."""
    page.evaluate("dispatchEvent(new Event('focus'))")


def wait_until_saved(page):
    page.evaluate("import('./page/store.js').then((store) => store.requestRefresh())")


def find_tile(page, key):
    return page.locator(f".tile[data-id='{key}']")


def enter_class(page, name):
    press_keys(page, "n")
    page.locator("#picker input").fill(name)
    press_keys(page, "Enter")


def expect_saved_count(page, count):
    expect(page.locator("#saved")).to_have_text(
        f"{count} decision{'' if count == 1 else 's'} in labels.csv"
    )


def expect_tiles(page, count):
    expect(page.locator(".tile")).to_have_count(count)
    return page.locator(".tile")


def run_refit(page, number):
    page.locator("#refit").press("Enter")
    expect(page.locator("#file")).to_have_text(f"model-reviewed-{number}.safetensors")
    expect(page.locator("#title")).to_have_text("Changed predictions")


def read_labels(annotation_path):
    return [record.label for record in read_manifest(annotation_path)]
