"""`fxcost calibrate`."""

import argparse

from fxcost.cli.devices import show
from fxcost.records.files import check_writable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu or cuda (default: this machine's GPU, else its CPU)")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="the TOML file to write (default: the cache, where later runs find it)"
    )


def run(args: argparse.Namespace) -> None:
    if args.output:
        check_writable(args.output)

    from fxcost.api.calibration import calibrate
    from fxcost.hardware import catalogue, host
    from fxcost.hardware.device_file import write_device
    from fxcost.hardware.store import make_folder
    from fxcost.progress import progress_bar

    # An earlier calibration is not read, so that a damaged one can be replaced.
    kind = (args.device or ("cuda" if host.has_gpu() else "cpu")).strip().lower()
    kind = kind if kind == "cpu" or (kind == "cuda" and host.has_gpu()) else catalogue.device_at_hand(args.device).kind
    path = args.output or catalogue.calibration_path(catalogue.described_device(kind))
    if not args.output:
        make_folder(path.parent)
        check_writable(path)
    with progress_bar("Calibrating") as progress:
        device, error = calibrate(kind, progress)
    write_device(device, path)
    show([device])
    print(f"Median error on the ops timed: {error:.0%} ({device.hardware}).\nWrote {path}")
