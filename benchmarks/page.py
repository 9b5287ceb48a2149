"""The size of the page for Llama-3-405B, and how soon it can be used.

python -m benchmarks.page
"""

import contextlib
import io
import tempfile
import time
from pathlib import Path

from fxcost.cli.main import main as fxcost
from tests import browser

COMMANDS = {
    "report": "analyze llama-3-405b --device h100",
    "plan on 128 ranks": "plan llama-3-405b --device h100 --ranks 128 --batch 512 --seq 4096",
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, browser.chromium() as chromium:
        path = Path(folder, "page.html")
        for name, command in COMMANDS.items():
            with contextlib.redirect_stdout(io.StringIO()):
                if fxcost([*command.split(), "-o", str(path)]):
                    raise SystemExit(1)
            start = time.perf_counter()
            with browser.opened(chromium, path) as page:
                page.wait_for_selector("body[data-ready]")
                page.screenshot()  # waits for the first paint
                ready = time.perf_counter()
                page.fill("#search", "layers.100.mlp.up_proj")
                page.screenshot()
                searched = time.perf_counter()
            size = path.stat().st_size / 1e6
            print(f"{name}: {size:.2f} MB, drawn in {ready - start:.2f} s, a search shown in {searched - ready:.2f} s")


if __name__ == "__main__":
    main()
