"""How fast the page answers, served and static; or, with `--picture`, the README's screenshot.

It needs Chromium, Playwright and `npm ci`. Times are taken in the page, from the event to the frame that
has the answer, while the searches of the change before are running.
"""

import argparse
import io
import os
import statistics
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.browser import ROOT, chromium, exported, open_page, served, settle

PICTURE = ROOT / "docs" / "page.png"
TARGETS_MS = {"served": 150, "static": 400}
FIRST_TARGET_S = 8
# Controls of the first example, with values to go through.
MOVES = {
    "set-rollout.utilization": ["0.5", "0.7", "0.4", "0.8", "0.55"],
    "set-lengths.max_response": ["2048", "4096", "8192", "1024", "3072"],
    "set-gpus": ["16", "4", "32", "2", "8"],
    "gpu": ["H200", "A100-80GB", "A100-40GB", "B200", "H100-80GB"],
    "set-trainer.lora_rank": ["8", "16", "32", "64", "0"],
}
WHEN_ANSWERED = """() => new Promise((resolve) => {
    const results = document.getElementById("results");
    const done = () => resolve(performance.now());
    const look = () => results.ariaBusy === "false" && requestAnimationFrame(done);
    new MutationObserver(look).observe(results, { attributeFilter: ["aria-busy"] });
    look();
})"""
MOVE = f"""async ([id, value]) => {{
    const control = Object.assign(document.getElementById(id), {{ value }});
    const start = performance.now();
    control.dispatchEvent(new Event("change"));
    return await ({WHEN_ANSWERED})() - start;
}}"""


def measure(browser, url):
    """Seconds to the first answer, with an empty cache, and milliseconds for each change."""
    page = open_page(browser, url)
    first_s = page.evaluate(WHEN_ANSWERED) / 1000
    settle(page, searches=True)
    changes_ms = []
    for control, values in MOVES.items():
        for value in values:
            changes_ms.append(page.evaluate(MOVE, [control, value]))
            assert page.is_visible("#answer"), page.inner_text("#problem")
            page.wait_for_timeout(400)
    page.context.close()
    return first_s, changes_ms


def picture(browser, url):
    page = open_page(browser, url, width=1280, height=800)
    settle(page, searches=True)
    image = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    image.quantize(256, Image.Quantize.MEDIANCUT).save(PICTURE, optimize=True)
    print(f"Wrote {PICTURE.relative_to(ROOT)}, {PICTURE.stat().st_size / 1000:.0f} kB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", action="store_true", help="write docs/page.png")
    parser.add_argument("--visits", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        os.environ["VRAMBENCH_HOME"] = folder  # without the user's calibration
        if options.picture:
            with exported(Path(folder) / "site") as url:  # where no installed version shows
                picture(browser, url)
            return
        print(f"Chromium {browser.version}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}.\n")
        print("| Page | First answer, median | A change, median | 95th percentile | Target |")
        print("|---" * 5 + "|")
        for way, host in (("served", served()), ("static", exported(Path(folder) / "site"))):
            with host as url:
                visits = [measure(browser, url) for _ in range(options.visits)]
            first_s = statistics.median(first for first, _ in visits)
            changes = [each for _, changes_ms in visits for each in changes_ms]
            usual, slow = statistics.median(changes), statistics.quantiles(changes, n=20)[-1]
            target = f"{TARGETS_MS[way]} ms" + (f"; {FIRST_TARGET_S} s at first" if way == "static" else "")
            print(f"| {way} | {first_s:.1f} s | {usual:.0f} ms | {slow:.0f} ms | {target} |", flush=True)


if __name__ == "__main__":
    main()
