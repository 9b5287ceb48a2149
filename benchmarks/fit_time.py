"""Fit the time model to published timings, and write fxcost/hardware/fitted.json.

python -m benchmarks.fit_time FOLDER [--cpu DEVICE.toml]
"""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks import published
from fxcost.costs.time.fit import Samples
from fxcost.hardware import factors
from fxcost.hardware.catalogue import resolve_device
from fxcost.records.files import write_atomically


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    published.add_arguments(parser)
    parser.add_argument("--cpu", help="a file from `fxcost calibrate`, whose factors become those of any CPU")
    args = parser.parse_args()
    rows = published.read_rows(args)
    kind, own = published.fit(rows, Samples([row.sample for row in rows], "cuda"), np.ones(len(rows), bool))
    devices = {
        name: {"factors": {key: value for key, value in fitted.items() if value != kind[key]}}
        for name, fitted in own.items()
    }
    for (name, where), points in published.read_transfers(args.folder).items():
        link = published.fit_link(points)
        devices.setdefault(name, {}).update({f"{where}_latency": link.latency, f"{where}_bandwidth": link.bandwidth})
    cpu = factors.fitted()["kinds"]["cpu"] | (dict(resolve_device(args.cpu).factors) if args.cpu else {})
    path = Path(factors.__file__).with_name("fitted.json")
    write_atomically(path, json.dumps({"kinds": {"cuda": kind, "cpu": cpu}, "devices": devices}, indent=1) + "\n")
    print(f"Fitted {len(kind)} factors to {len(rows):,} rows, and wrote {path}.")


if __name__ == "__main__":
    main()
