"""Screenshots of the page. With no arguments, the README's picture.

python -m benchmarks.pictures [--gallery FOLDER]
"""

import argparse
import tempfile
from pathlib import Path

from fxcost.cli.main import main as fxcost
from tests import browser

README = "plan llama-3-8b --cluster 8xh100 --batch 32 --seq 8k --dtype bf16 --master-weights --fuse"
GALLERY = {
    "resnet50": "analyze resnet50 --batch 64 --device a100-80gb --autocast bf16",
    "unet": "analyze tests.zoo:UNet --input 3x256x256 --batch 16 --device rtx4090",
    "t5": "analyze t5-small --batch 16 --device a100-80gb",
    "llama": "analyze llama-3-8b --seq 4096 --device h100",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gallery", type=Path, help="write four models here, light and dark")
    gallery = parser.parse_args().gallery
    with tempfile.TemporaryDirectory() as folder, browser.chromium() as chromium:
        page_file = Path(folder, "page.html")
        for name, command in (GALLERY if gallery else {"plan": README}).items():
            fxcost([*command.split(), "--measurements", "none", "-o", str(page_file)])
            for scheme in ("light", "dark") if gallery else ("light",):
                with browser.opened(chromium, page_file, scheme, size=(1400, 1500)) as page:
                    page.screenshot(
                        path=gallery / f"{name}-{scheme}.png" if gallery else "docs/plan.png", full_page=bool(gallery)
                    )


if __name__ == "__main__":
    main()
