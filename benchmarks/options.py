"""The options that benchmarks share."""

import argparse
from pathlib import Path

INVENTED = Path(__file__).parent / "published" / "invented"


def parser_of(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="run a token case, whose figures mean nothing")
    return parser


def parse_with_tables(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """`folder` is that of the published tables, or of invented ones for a quick run."""
    parser.add_argument("folder", type=Path, nargs="?", help="the published CSV files")
    args = parser.parse_args()
    if args.quick == bool(args.folder):
        parser.error("Give either the folder of the published tables, or --quick.")
    args.folder = args.folder or INVENTED
    return args
