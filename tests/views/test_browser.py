"""The page in headless Chromium: laptop, phone, print and notebook."""

import shutil

import pytest

from genbound._analyze.result import comparison_page
from genbound._results.writers import as_html
from tests.views import records

QUIET = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
SMALLEST_FIGURE_TEXT = """() => Math.min(...[...document.querySelectorAll("svg text")].map(
    text => parseFloat(getComputedStyle(text).fontSize) * Math.hypot(
        text.getScreenCTM().a, text.getScreenCTM().b)))"""
OVERFLOW = """() => Math.max(...[...document.querySelectorAll("html, .gb-table")]
    .map(box => box.scrollWidth - box.clientWidth))"""
PAGES = {
    "analysis": lambda: records.report()._page(),
    "awkward": lambda: records.awkward_report()._page(),
    "certificate": lambda: records.certificate()._page(),
    "study": lambda: records.study(records.AWKWARD[:3])._page(),
    "comparison": lambda: comparison_page(
        {
            records.AWKWARD[0]: records.report(),
            records.AWKWARD[2]: records.report(log10=400.0),
            "certified": records.certificate(),
            "measured": records.measures(),
        }
    ),
}


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("Chromium is not on PATH, so the page is not opened in a browser")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET.split())


@pytest.fixture
def tab(browser):
    tab = browser.new_page()
    yield tab
    tab.close()


@pytest.mark.parametrize("name", PAGES)
def test_the_page_is_self_contained_and_legible(tab, tmp_path, name):
    page = PAGES[name]()
    file = tmp_path / "page.html"
    file.write_text(as_html(page), "utf-8")
    requests, complaints = [], []
    tab.on("request", lambda request: requests.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        tab.on(event, lambda complaint: complaints.append(complaint))
    tab.goto(file.as_uri())

    assert tab.inner_text("body").startswith(page.headline)
    assert tab.locator("figure svg").count() == len(page.plots) > 1
    assert tab.locator("script, img, a, iframe").count() == 0
    for width in (1280, 375):
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate(OVERFLOW) == 0
        assert tab.evaluate(SMALLEST_FIGURE_TEXT) >= 9.5
    tab.set_viewport_size({"width": 688, "height": 1000})  # A4 inside its margins
    tab.emulate_media(media="print")
    assert tab.evaluate(OVERFLOW) == 0
    assert requests == [file.as_uri()]
    assert complaints == []

    if name == "analysis":
        assert "2.5×10¹¹" in tab.locator("td").all_text_contents()
        policy = tab.get_attribute("meta[http-equiv=Content-Security-Policy]", "content")
        assert policy.startswith("default-src 'none'")
    if name == "awkward":
        plain = {name for name in records.AWKWARD if name.isprintable()}
        assert plain <= set(tab.locator("td").all_text_contents())
        drawn = {text.strip() for text in tab.locator("svg text").all_text_contents()}
        assert {name for name in plain if len(name) <= 20} <= drawn


def test_in_a_notebook_no_style_leaks(tab):
    styles = """() => [document.documentElement, document.body,
        ...document.querySelectorAll("#other, #other *")].map(element => {
            const style = getComputedStyle(element);
            return [...style].filter(name => !/height|block-size|origin/.test(name))
                .map(name => style.getPropertyValue(name)).join();
        })"""
    other = (
        "<article id=other><header><h1>a</h1></header><h2>b</h2><p>c</p><ul><li>d</li></ul>"
        "<table><tr><td>e</td></tr></table><figure><svg><path/></svg></figure></article>"
    )
    tab.set_content(other)
    before = tab.evaluate(styles)
    tab.set_content(other + records.certificate()._repr_html_())
    assert tab.locator(".genbound figure svg").count() == 2
    assert tab.evaluate(styles) == before
