"""Screenshots of the page. With no arguments, the README's picture.

python -m benchmarks.pictures [--gallery FOLDER]
"""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.options import parser_of
from benchmarks.page import QUICK
from fxcost.cli.main import main as fxcost
from tests import browser

README = "plan llama-3-8b --cluster 8xh100 --batch 32 --seq 8k --dtype bf16 --master-weights --fuse"
GALLERY = {
    "resnet50": "analyze resnet50 --batch 64 --device a100-80gb --autocast bf16",
    "unet": "analyze tests.zoo:UNet --input 3x256x256 --batch 16 --device rtx4090",
    "t5": "plan t5-small --batch 32 --device a100-80gb --ranks 4",
    "llama": "analyze llama-3-8b --seq 4096 --device h100",
    "sharded": f"{README.replace('8xh100', '16xh100')} --ranks 4 --tensor-parallel 2 --shard full --schedule 1f1b",
}
LAPTOP = (1280, 720)


def written(command: str, path: Path) -> Path:
    with contextlib.redirect_stdout(io.StringIO()):
        if fxcost([*command.split(), "--measurements", "none", "-o", str(path)]):
            raise SystemExit(1)
    return path


def photograph(chromium: Any, source: Path, picture: Path, size: tuple[int, int], scheme: str = "light") -> int:
    """Returns the height of the whole page."""
    with browser.opened(chromium, source, scheme, size) as page:
        page.screenshot(path=picture)
        print(f"{picture}: {size[0]}×{size[1]}")
        return page.evaluate("document.documentElement.scrollHeight")


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--gallery", type=Path, help="write five pages here: light and dark, at 1280×720 and whole")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, browser.chromium() as chromium:
        source = Path(scratch, "page.html")
        if not (args.gallery or args.quick):
            photograph(chromium, written(README, source), Path("docs/plan.png"), (1400, 1300))
            return
        folder = args.gallery or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name, command in (QUICK if args.quick else GALLERY).items():
            written(command, source)
            for scheme in ("light", "dark"):
                height = photograph(chromium, source, folder / f"{name}-{scheme}.png", LAPTOP, scheme)
                photograph(chromium, source, folder / f"{name}-{scheme}-whole.png", (LAPTOP[0], height), scheme)


if __name__ == "__main__":
    main()
