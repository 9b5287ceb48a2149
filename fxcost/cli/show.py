"""`fxcost show FILE.json`."""

import argparse
import sys
from pathlib import Path

from fxcost.cli import options
from fxcost.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE.json", help="a saved report or plan; without -o, its page goes beside it")
    parser.add_argument("--open", action="store_true", help="open the page in a browser")
    options.add_output_arguments(parser)


def run(args: argparse.Namespace) -> None:
    import webbrowser

    from fxcost.api.loading import load

    result = load(args.file)
    pages = [Path(path) for path in args.output if path.lower().endswith(".html")]
    if not pages and (args.open or not (args.output or args.json)):
        pages = [_page_beside(Path(args.file).expanduser())]
        args.output = [*args.output, str(pages[0])]
    options.check_outputs(args)
    options.emit(result, args)
    if pages:
        print(f"\nThe page is in {pages[0]}", file=sys.stderr)
    if args.open:
        webbrowser.open(pages[0].resolve().as_uri())


def _page_beside(source: Path) -> Path:
    from fxcost.render.html import GENERATOR

    page = source.with_suffix(".html")
    if page.is_file():
        with page.open("rb") as file:
            if page == source or GENERATOR.encode() not in file.read(1000):
                raise UsageError(f"{page} exists and is not a page of fxcost's. Name the page with -o.")
    return page
