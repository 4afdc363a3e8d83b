"""What the HTML page costs to write, and a browser's main thread to show. Needs chromium on PATH."""

import shutil
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from oomdoc.record import record_json
from oomdoc.record.schema import ModuleUse, Peak, Record
from oomdoc.reports import html
from oomdoc.system.units import MIB

LAYERS = 2000
AFTER_PAINT = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
ZOOM = "document.querySelectorAll('.cells button')[1].click()"


def many_layers() -> Record:
    modules = tuple(ModuleUse(f"blocks.{index // 20}.part{index % 4}.{index % 20}", MIB) for index in range(LAYERS))
    return Record(peak=Peak(LAYERS * MIB, LAYERS * MIB, LAYERS * MIB), modules=modules)


def measure(name: str, record: Record, browser: Browser, path: Path) -> None:
    start = time.process_time()
    path.write_text(html.page(record), encoding="utf-8")
    drawing_ms = 1000 * (time.process_time() - start)
    page = browser.new_page()
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def busy_ms() -> float:
        page.evaluate(AFTER_PAINT)
        metrics = tools.send("Performance.getMetrics")["metrics"]
        return 1000 * next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    page.goto(path.as_uri())
    opening_ms = busy_ms()
    page.evaluate(ZOOM)
    zoom_ms = busy_ms() - opening_ms
    print(
        f"{name}: {path.stat().st_size / 1000:.0f} kB, written in {drawing_ms:.0f} ms, "
        f"opened in {opening_ms:.0f} ms, zoomed in {zoom_ms:.0f} ms"
    )


def measure_pages(saved_record: Path) -> None:
    page = saved_record.with_suffix(".html")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        measure("The snapshot's page", record_json.load(saved_record), browser, page)
        measure(f"A page of {LAYERS:,} layers", many_layers(), browser, page)
