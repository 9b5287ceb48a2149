"""List the devices that are known by name."""

import argparse

from fxcost.hardware.device import Device
from fxcost.records.units import format_bytes

_BASES = {
    "fitted": "fitted: its constants come from published timings of this GPU.",
    "datasheet": "datasheet: peaks alone, with the constants of other GPUs.",
    "assumed": "assumed: a guess, which `fxcost calibrate` replaces.",
    "calibrated": "calibrated: measured by `fxcost calibrate`.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="DEVICE", help="only these names or TOML files; `cpu` is this one")


def run(args: argparse.Namespace) -> None:
    from fxcost.hardware.catalogue import catalogue, resolve_device

    show([resolve_device(name) for name in args.names] or list(catalogue().values()))


def show(devices: list[Device]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table("Device", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in (
        "Usable\nmemory",
        "fp32\nTFLOP/s",
        "16-bit\nTFLOP/s",
        "Memory\nGB/s",
        "Link\nGB/s",
        "Network\nGB/s",
    ):
        table.add_column(heading, justify="right")
    table.add_column("Basis")
    for device in devices:
        peaks = (device.peak_flops("fp32"), max(device.peak_flops("fp16"), device.peak_flops("bf16")))
        rates = (device.bandwidth, device.link_bandwidth, device.network_bandwidth * max(device.network_cards, 1))
        figures = [*(peak / 1e12 for peak in peaks), *(rate / 1e9 for rate in rates)]
        shown = (f"{figure:.0f}" if figure >= 100 else f"{figure:.3g}" for figure in figures)
        table.add_row(device.name, format_bytes(device.usable_memory), *shown, device.basis)
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(
        table,
        "",
        "Links are as achieved, one way; the network is that of a whole machine.",
        *(text for basis, text in _BASES.items() if basis in {d.basis for d in devices}),
        sep="\n",
    )
