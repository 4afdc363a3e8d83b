"""The HTML page in headless Chromium."""

import shutil
from dataclasses import replace

import pytest
from html_records import HOSTILE, MESSAGE, PROBE, RUN, SNAPSHOT, renamed

from oomdoc.record.schema import ModuleUse
from oomdoc.reports import html

playwright = pytest.importorskip("playwright.sync_api")

LAPTOP, PHONE = 1280, 360
EVERYTHING = replace(PROBE, others=(RUN, MESSAGE, SNAPSHOT))
OPEN_ALL = "document.querySelectorAll('details').forEach((each) => (each.open = true))"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    """Open a record's page. The test fails if the page logs an error, opens a dialog or fetches anything."""
    path, troubles, pages = tmp_path / "page.html", [], []

    def open_page(record, width=LAPTOP, **options):
        path.write_text(html.page(record), encoding="utf-8")
        page = browser.new_page(viewport={"width": width, "height": 800}, **options)
        pages.append(page)
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda trouble: troubles.append(trouble))
        page.on("request", lambda request: request.url == path.as_uri() or troubles.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not troubles


def box(page, label):
    return page.locator(".cells:visible button").filter(has=page.get_by_text(label, exact=True))


def height_share(page, label):
    return box(page, label).bounding_box()["height"] / page.locator(".cells:visible").bounding_box()["height"]


def trail(page):
    return page.locator(".trail:visible button").all_inner_texts()


def test_a_click_zooms_in_and_the_leftmost_box_or_the_trail_zooms_out(show):
    page = show(PROBE)
    assert height_share(page, "layer1") == pytest.approx(4 / 6.5, abs=0.01)
    box(page, "layer1.0").click()
    assert trail(page) == ["all tensors", "layer1", "layer1.0"]
    assert (height_share(page, "layer1.0"), height_share(page, "conv")) == pytest.approx((1, 2 / 3), abs=0.01)
    assert not box(page, "head").is_visible()
    box(page, "conv").hover()
    assert "Conv2d · 64×8×8 float32 · model.py:12" in page.locator(".readout:visible").inner_text()
    box(page, "layer1.0").click()
    assert trail(page) == ["all tensors", "layer1"]
    page.locator(".trail:visible button").first.click()
    assert height_share(page, "head") == pytest.approx(1 / 6.5, abs=0.01)


def test_a_box_too_thin_to_draw_appears_on_a_zoom(show):
    page = show(replace(PROBE, modules=(*PROBE.modules, ModuleUse("layer1.bias", 512))))
    assert box(page, "bias").get_attribute("hidden") is not None
    box(page, "layer1").click()
    assert box(page, "bias").get_attribute("hidden") is None


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_the_keyboard_reaches_and_works_every_chart(show):
    page = show(PROBE, PHONE)
    press(page, "Tab", "ArrowRight")
    assert page.locator(".moment").inner_text() == "Event 100 (backward): 8.0 GiB in all"
    page.get_by_label("By layer", exact=True).focus()
    press(page, "Tab", "Tab", "ArrowRight", "Enter")
    assert trail(page) == ["all tensors", "layer1"]
    press(page, "Escape", "ArrowRight", "ArrowRight", "ArrowRight", "ArrowDown")  # a column beyond a phone's edge
    assert page.locator(":focus b").inner_text() == "relu()"
    focused = page.locator(":focus").bounding_box()
    assert focused["x"] + 50 < focused["x"] + focused["width"] < PHONE
    page.get_by_label("By layer", exact=True).focus()
    press(page, "ArrowRight")
    assert height_share(page, "line 12") == pytest.approx(4 / 6.5, abs=0.01)


def test_the_legend_follows_the_pointer_and_returns_to_the_peak(show):
    page = show(PROBE)
    reading = page.locator(".legend li", has_text="activations").locator("b")
    page.locator(".plot").hover(position={"x": 3, "y": 100})
    assert reading.inner_text() == "0 B"
    page.locator("h1").hover()
    assert reading.inner_text() == "5.0 GiB"


def test_without_javascript_the_charts_tabs_and_fixes_still_show(show):
    page = show(PROBE, java_script_enabled=False)
    assert height_share(page, "layer1") == pytest.approx(4 / 6.5, abs=0.01)
    assert page.locator(".plot polygon:visible").count() == 4
    assert not page.get_by_text("Click one to zoom in").is_visible()
    page.get_by_text("By line", exact=True).click()
    assert box(page, "line 12").is_visible()
    page.get_by_text("segments", exact=True).click()
    assert page.get_by_text("setting = True").is_visible()


def test_names_stay_text_even_after_a_zoom(show):
    page = show(renamed(EVERYTHING, HOSTILE))
    page.locator(".cells button").nth(1).click()
    assert HOSTILE in page.locator(".readout").first.inner_text()
    assert page.locator("img, [onerror], [onfocus]").count() == 0


def test_each_further_device_has_charts_of_its_own(show):
    page = show(replace(PROBE, others=(PROBE,)))
    page.locator(".others summary").first.click()
    page.locator(".others").get_by_text("By line", exact=True).click()
    assert page.locator(".icicle:visible").evaluate_all("(all) => all.map((each) => each.classList[1])") == [
        "by-layer", "by-line",
    ]  # fmt: skip


@pytest.mark.parametrize("record", [EVERYTHING, renamed(EVERYTHING, "long_" * 40)], ids=["usual", "long names"])
@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_nothing_scrolls_sideways(show, record, width):
    page = show(record, width)
    page.evaluate(OPEN_ALL)
    assert page.evaluate("document.documentElement.scrollWidth") <= width


# WCAG's contrast ratio between each text and the first opaque background behind it.
CONTRASTS = """() => {
  const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const rgba = (colour) => {
    canvas.clearRect(0, 0, 1, 1);
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    return [...canvas.getImageData(0, 0, 1, 1).data].map((value) => value / 255);
  };
  const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const behind = (element) => {
    const colour = rgba(getComputedStyle(element).backgroundColor);
    return colour[3] === 1 ? colour : behind(element.parentElement);
  };
  const hasText = (element) => [...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
  return [...document.querySelectorAll("main *")].filter(hasText).map((element) => {
    const ratio = light(rgba(getComputedStyle(element).color)) / light(behind(element));
    return [element.textContent, ratio];
  });
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_stands_out_in_both_schemes(show, scheme):
    contrasts = show(EVERYTHING, color_scheme=scheme).evaluate(CONTRASTS)
    assert (dict(contrasts)["A note."] > 1) == (scheme == "dark")
    assert [(text, ratio) for text, ratio in contrasts if max(ratio, 1 / ratio) < 4.5] == []
