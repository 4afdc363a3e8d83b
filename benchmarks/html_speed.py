"""CPU time and size of the HTML page for a generated snapshot of a million events, and for the largest tree of layers.

The browser's figures are those of the page's main thread.

Usage: python -m benchmarks.html_speed    (needs chromium on PATH)
"""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from oomdoc.record import record_json
from oomdoc.record.schema import ModuleUse, Peak, Record
from oomdoc.reports import html
from oomdoc.system.units import MIB

EVENTS, TENSORS_PER_STEP, LAYERS = 1_000_000, 500, 2000
AFTER_PAINT = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
ZOOM = "document.querySelectorAll('.cells button')[1].click()"


def write_snapshot(path: Path) -> None:
    stacks = [
        [{"filename": f"net{index % 9}.py", "line": index, "name": "forward"}] for index in range(TENSORS_PER_STEP)
    ]
    events = [
        {"action": action, "addr": index * MIB, "size": MIB, "stream": 0, "frames": stacks[index]}
        for _ in range(-(-EVENTS // (3 * TENSORS_PER_STEP)))
        for action in ("alloc", "free_requested", "free_completed")
        for index in range(TENSORS_PER_STEP)
    ]
    size = TENSORS_PER_STEP * MIB
    segment = {"device": 0, "address": 0, "total_size": size, "blocks": [{"size": size, "state": "inactive"}]}
    path.write_bytes(pickle.dumps({"segments": [segment], "device_traces": [events]}))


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


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        snapshot, saved, page = (Path(folder, name) for name in ("snapshot.pickle", "record.json", "page.html"))
        write_snapshot(snapshot)
        command = [sys.executable, "-m", "oomdoc", "explain", snapshot, "--json", saved, "--html", page]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        record, times = record_json.load(saved), os.times()
        print(f"oomdoc explain --html on a {record.source}: {times.children_user + times.children_system:.1f} s")
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        measure("the snapshot's page", record, browser, page)
        measure(f"a page of {LAYERS:,} layers", many_layers(), browser, page)


if __name__ == "__main__":
    main()
