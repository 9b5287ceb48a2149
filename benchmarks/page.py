"""The size of the page for Llama-3-405B, how soon it can be used, and how soon it answers.

python -m benchmarks.page [SAVED.json ...]
"""

import contextlib
import io
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.options import parser_of
from fxcost.cli.main import main as fxcost
from tests import browser

_ON_512 = "plan llama-3-405b --cluster 512xh100 --batch 512 --seq 4096 --dtype bf16"
COMMANDS = {
    "report": "analyze llama-3-405b --device h100",
    "plan on 512 GPUs, 8 × 8 × 8": f"{_ON_512} --ranks 8 --tensor-parallel 8",
    "plan on 512 GPUs, 64 × 1 × 8": f"{_ON_512} --ranks 64 --tensor-parallel 8",
}
QUICK = {"plan on 2 GPUs": "plan tests.zoo:UNet --input 3x32x32 --batch 4 --device h100 --ranks 2"}
MOST_BYTES, MOST_SECONDS, ROUNDS = 5e6, 2.0, 5
_PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now() / 1000))))"


def timed(chromium: Any, path: Path) -> tuple[float, float, float]:
    """The seconds until the page is painted, its main thread's CPU seconds by then, and the seconds of a search."""
    with contextlib.closing(chromium.new_page(viewport={"width": 1280, "height": 720})) as page:
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})
        page.goto(path.as_uri())
        drawn = page.evaluate(_PAINTED)
        metrics = {each["name"]: each["value"] for each in tools.send("Performance.getMetrics")["metrics"]}
        assert page.get_attribute("body", "data-ready")
        start = time.perf_counter()
        page.fill("#search", "up")
        page.evaluate(_PAINTED)
        return drawn, metrics["TaskDuration"], time.perf_counter() - start


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("saved", nargs="*", help="results to draw, in place of planning anew")
    args = parser.parse_args()
    commands = {name: command.split() for name, command in (QUICK if args.quick else COMMANDS).items()}
    with tempfile.TemporaryDirectory() as folder, browser.chromium() as chromium:
        path = Path(folder, "page.html")
        for name, command in ({name: ["show", name] for name in args.saved} or commands).items():
            with contextlib.redirect_stdout(io.StringIO()):
                if fxcost([*command, "-o", str(path)]):
                    raise SystemExit(1)
            rounds = [timed(chromium, path) for _ in range(1 if args.quick else ROUNDS)]
            size, (drawn, busy, searched) = path.stat().st_size, map(statistics.median, zip(*rounds, strict=True))
            verdict = "within" if size < MOST_BYTES and drawn < MOST_SECONDS else "NOT within"
            print(
                f"{name}: {size / 1e6:.2f} MB, drawn in {drawn:.2f} s ({verdict} {MOST_BYTES / 1e6:.0f} MB and "
                f"{MOST_SECONDS:.0f} s) with {busy:.2f} s of CPU, a search shown in {searched:.2f} s"
            )


if __name__ == "__main__":
    main()
