"""Opening a page from its file in a real Chromium, with no network."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

WIDTHS = {"desktop": 1280, "phone": 390}

# Whatever lies right of the window, or is hidden in a table that scrolls sideways.
OUT_OF_SIGHT = """async () => {
  document.querySelectorAll("details").forEach((details) => (details.open = true));
  for (let i = 0; i < 3; i++) await new Promise(requestAnimationFrame);
  const boxes = [document.documentElement, ...document.querySelectorAll(".scroll")];
  return boxes.filter((box) => box.scrollWidth > box.clientWidth + 1).map((box) => box.outerText);
}"""


@contextmanager
def launched():
    sync_api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    with sync_api.sync_playwright() as playwright:
        names = ("chromium", "chromium-browser", "google-chrome")
        path = next(filter(None, map(shutil.which, names)), playwright.chromium.executable_path)
        if not Path(path).is_file():
            pytest.skip("there is no Chromium on PATH, and playwright has not installed its own")
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def opened(browser, path, width=WIDTHS["desktop"], within=None, **options):
    """Fails on any request that leaves the page's folder, and on any console message, error or dialog."""
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
    page.set_default_timeout(15_000)
    trouble = []
    own = ((within or path.parent).as_uri(), "data:")
    page.on("request", lambda request: request.url.startswith(own) or trouble.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, trouble.append)
    page.goto(path.as_uri())
    yield page
    page.close()
    assert not trouble


def search(page, text):
    """Type into the search box, and give the view or the list that comes."""
    page.fill("#search input", " ")
    page.wait_for_selector("#view > *", state="detached")
    page.fill("#search input", text)
    page.wait_for_selector("#view > *")
    return page.locator("#view")


def tab_to(page, text, most=40):
    """Press Tab until the focus is on something with that text, and then Enter."""
    for _ in range(most):
        page.keyboard.press("Tab")
        if text in page.evaluate("document.activeElement.innerText"):
            return page.keyboard.press("Enter")
    raise AssertionError(f"{most} Tabs did not reach {text!r}")


def cells(table):
    return [[" ".join(cell.split()) for cell in row] for row in table.evaluate(_CELLS)]


_CELLS = "table => [...table.tBodies[0].rows].map(row => [...row.cells].map(cell => cell.innerText))"
