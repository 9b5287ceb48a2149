"""`fxcost compare BEFORE.json AFTER.json`."""

import argparse

from fxcost.cli import options
from fxcost.records.limits import whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE.json", help="a saved report or plan")
    parser.add_argument("after", metavar="AFTER.json", help="another of the same kind")
    parser.add_argument(
        "-o", "--output", action="append", default=[], metavar="FILE", help="also save as .html or .md; may be repeated"
    )
    parser.add_argument("--top", type=int, default=10, metavar="N", help="changes to print (default: 10)")


def run(args: argparse.Namespace) -> None:
    from fxcost.api.comparison import compare
    from fxcost.render.comparison import comparison_sheet
    from fxcost.render.terminal import print_sheet

    top = whole_number("--top", args.top)
    options.check_sheet_outputs(args)
    comparison = compare(args.before, args.after)
    for path in args.output:
        comparison.save(path)
    print_sheet(comparison_sheet(*comparison._records, top=top))
