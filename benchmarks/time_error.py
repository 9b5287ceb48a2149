"""The time model's error on published timings.

python -m benchmarks.time_error FOLDER [--plot FILE]

"Left out" fits the factors afresh without the row's whole model family (for a kernel, its shape of weight or of
heads; for a transfer, a fifth of the sizes). "As shipped" uses the committed factors, and is the figure to read
for families that they were not fitted to.
"""

import argparse

import numpy as np
from rich.console import Console
from rich.table import Table

from benchmarks import published
from fxcost.costs.time.fit import Samples
from fxcost.costs.time.op_time import factors_of
from fxcost.hardware.catalogue import resolve_device

FOLDS = 5
Results = dict[str, np.ndarray]  # for each table, rows of measured, left-out and shipped seconds


def kernel_results(rows: list[published.Row]) -> Results:
    samples = Samples([row.sample for row in rows], "cuda")
    groups = {group: index for index, group in enumerate(sorted({row.group for row in rows}))}
    folds = np.array([groups[row.group] % FOLDS for row in rows])
    devices, tables = np.array([row.device for row in rows]), np.array([row.table for row in rows])
    left_out, shipped = np.zeros(len(rows)), np.zeros(len(rows))
    for fold in range(FOLDS):
        for name, factors in published.fit(rows, samples, folds != fold)[1].items():
            left_out += samples.predict(factors) * (folds == fold) * (devices == name)
    for name in set(devices):
        shipped += samples.predict(factors_of(resolve_device(name))) * (devices == name)
    return {table: np.stack([samples.seconds, left_out, shipped])[:, tables == table] for table in sorted(set(tables))}


def transfer_results(series: dict[tuple[str, str], np.ndarray]) -> Results:
    results = {}
    for (name, where), points in sorted(series.items()):
        folds, device = np.arange(len(points)) % FOLDS, resolve_device(name)
        links = [published.fit_link(points[folds != fold]) for fold in range(FOLDS)]
        left_out = [links[fold].time(nbytes) for fold, nbytes in zip(folds, points[:, 0], strict=True)]
        shipped = getattr(device, f"{where}_latency") + points[:, 0] / getattr(device, f"{where}_bandwidth")
        results[f"transfer-{name}-{where}"] = np.stack([points[:, 1], left_out, shipped])
    return results


def plot(results: Results, path: str) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 3, figsize=(12, 4.2), layout="constrained")
    for panel, kinds in zip(panels, (("timm",), ("matmul", "attention"), ("transfer",)), strict=True):
        for table, (measured, left_out, _) in results.items():
            if table.startswith(kinds):
                panel.loglog(measured * 1e3, left_out * 1e3, ".", markersize=2.5, alpha=0.6, label=table)
        ends = panel.get_xlim()
        panel.plot(ends, ends, color="black", linewidth=0.6)
        panel.set(xlabel="measured (ms)", ylabel="predicted when left out (ms)", xlim=ends, ylim=ends)
        panel.legend(fontsize=8, markerscale=4, frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    published.add_arguments(parser)
    parser.add_argument("--plot", metavar="FILE", help="draw predicted against measured")
    args = parser.parse_args()
    rows = published.read_rows(args)
    results = kernel_results(rows) | transfer_results(published.read_transfers(args.folder))
    table = Table("Data", "Rows", "Left out: median", "90th", "As shipped: median", "90th", box=None)
    for name, (measured, *predictions) in results.items():
        errors = [np.percentile(np.abs(each / measured - 1), rank) for each in predictions for rank in (50, 90)]
        table.add_row(name, str(len(measured)), *(f"{error:.1%}" for error in errors))
    Console(width=110).print(table)
    models = {(row.group, row.name) for row in rows if row.table.startswith("timm")}
    print(f"{len(models)} timm models of {len({family for family, _ in models})} families")
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
