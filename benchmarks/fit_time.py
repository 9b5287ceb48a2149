"""Fit the time model to published timings, and write fxcost/hardware/fitted.json.

python -m benchmarks.fit_time FOLDER [--cpu DEVICE.toml]
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.options import parse_with_tables, parser_of
from benchmarks.published import fitting, left_out, links, pipelines
from fxcost.hardware import catalogue, factors
from fxcost.hardware.datasheets import DATASHEETS
from fxcost.hardware.factors import COMMUNICATION_FACTORS
from fxcost.records.files import write_atomically

PATH = Path(factors.__file__).with_name("fitted.json")


def write(constants: dict[str, Any]) -> None:
    write_atomically(PATH, json.dumps(constants, indent=1) + "\n")
    for cache in (factors.fitted, factors.factors_for, catalogue.catalogue):
        cache.cache_clear()


def main() -> None:
    parser = parser_of(__doc__)
    fitting.add_arguments(parser)
    parser.add_argument("--cpu", help="a file from `fxcost calibrate`, whose factors become those of any CPU")
    args = parse_with_tables(parser)
    fit, series = fitting.Fit(fitting.read_rows(args)), links.read_series(args.folder)
    everything = np.ones(len(fit.rows), bool)
    general, link_fit, before = fit.general(everything), links.fit(series, series), factors.fitted()
    fabrics = {DATASHEETS[each.device.name].fabric: each.device.name for each in series}
    constants = before | {
        "kinds": {
            "cuda": before["kinds"]["cuda"] | general | link_fit.general,
            "cpu": before["kinds"]["cpu"] | (dict(catalogue.resolve_device(args.cpu).factors) if args.cpu else {}),
        },
        "chips": {
            chip: {name: value for name, value in own.items() if value != general[name]}
            for chip, own in fit.by_chip(general, everything).items()
        },
        "measured": sorted({row.device.name for row in fit.rows}),
        "links": {
            fabric: {
                "figures": links.rounded(link_fit.figures(name)),
                "factors": {
                    key: value for key, value in link_fit.by_fabric[fabric].items() if key in COMMUNICATION_FACTORS
                },
            }
            for fabric, name in fabrics.items()
        },
    }
    if args.quick:
        return print(f"Fitted {len(constants['kinds']['cuda'])} factors to invented rows, and wrote nothing.")
    write(constants)  # the pipelines below are predicted with it
    predictions = [*left_out.steps(fit, pipelines.read_runs(args.folder)), *left_out.messages(series)]
    write(constants | {"errors": left_out.errors_by_kind(predictions)})
    print(f"Fitted {len(general)} factors of ops to {len(fit.rows):,} rows, and the links. Wrote {PATH}.")


if __name__ == "__main__":
    main()
