"""The page, in Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

import bento
from tests.judging.findings.traces import write_trace
from tests.surface.reporting import habits

MARKUP = '"><img src=x onerror=alert(1)></style><b id=planted>'


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and fails the test if the page logs an error or loads anything else."""
    page, problems, file = browser.new_page(offline=True), [], tmp_path / "report.html"
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url == file.as_uri() or problems.append(request.url))

    def show(result):
        result.write(file, "html")
        page.goto(file.as_uri())
        return page

    yield show
    page.close()
    assert not problems


def test_the_site_table_sorts_as_numbers_and_filters(show, tmp_path):
    script = "FL a;" * 9 + "WB a;" * 1000 + "SF;" * 20
    page = show(bento.report(write_trace(tmp_path / "t", script)))
    executed = page.locator("#sites tbody tr:visible td:nth-child(4)")
    page.get_by_role("button", name="executed").click()
    assert executed.all_inner_texts() == ["1,000", "20", "9"]
    page.get_by_role("button", name="executed").click()
    assert executed.all_inner_texts() == ["9", "20", "1,000"]
    page.get_by_label("Filter sites").fill("SFENCE")
    assert executed.all_inner_texts() == ["20"]


def test_a_site_opens_its_source_and_disassembly_as_text(show, program, tmp_path):
    page = show(bento.report(habits.trace(program, tmp_path, "entry_and_token")))
    page.locator("#sites tr", has_text="mfence").get_by_role("link").click()
    assert page.locator("details:target .disassembly .here").inner_text().endswith("mfence")
    assert page.locator("details:target .source .here").is_visible()
    assert '<script>document.title = "owned"</script>' in page.locator("#source").inner_text()
    assert page.locator("script").count() == 1


def test_names_stay_text(show, tmp_path):
    trace = write_trace(tmp_path / "<i>", "st b; FL a; FL= a", module=MARKUP, pool=MARKUP)
    page = show(bento.report(trace))
    assert page.locator("img, #planted").count() == 0
    assert MARKUP in page.locator("#heat figcaption").inner_text()
    assert page.title() == "bento report: <i>"


def test_before_and_after_have_their_own_charts(show, tmp_path):
    before = write_trace(tmp_path / "before", "FL 0; FL= 0; FL 5; MF")
    page = show(bento.report(write_trace(tmp_path / "after", "WB 0; SF"), against=before))
    flushes = page.locator("#before tbody tr").first
    assert flushes.inner_text().split() == ["flushes", "3", "1", "-67%"]
    assert [chart.locator("g").count() for chart in page.locator(".timeline").all()] == [4, 2]
    assert page.locator(".heat").first.locator(".hot").all_text_contents() == [
        "0x0: 2 flushes, 1 redundant",
        "0x140: 1 flush, 0 redundant",
    ]
    assert page.locator(".heat svg").first.bounding_box()["width"] > 500
