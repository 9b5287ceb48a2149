"""`fxcost show FILE.json`."""

import argparse

from fxcost.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE.json", help="a saved report or plan")
    parser.add_argument("--open", action="store_true", help="write the page beside the file, and open it in a browser")
    options.add_output_arguments(parser)


def run(args: argparse.Namespace) -> None:
    import webbrowser
    from pathlib import Path

    from fxcost.api.loading import load

    pages = [path for path in args.output if path.lower().endswith(".html")]
    if args.open and not pages:
        pages = [f"{args.file}.html"]
        args.output = [*args.output, *pages]
    options.check_outputs(args)
    options.emit(load(args.file), args)
    if args.open:
        print(f"Wrote {pages[0]}")
        webbrowser.open(Path(pages[0]).resolve().as_uri())
