"""`compare`, against changes whose size a formula gives."""

import collections
import functools
import html
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fxcost
from fxcost.errors import FormatError, UsageError
from fxcost.records.units import format_seconds

FIXTURES = Path(__file__).parent.parent / "fixtures"
ROWS, WIDTH = 8192, 1024
analyze = functools.partial(fxcost.analyze, device="h100", optimizer=None, measurements=None)


def network(*inner, head="head"):
    with fxcost.MetaTensorMode():
        blocks = [nn.Sequential(nn.Linear(WIDTH, size, False), nn.Linear(size, WIDTH, False)) for size in inner]
        model = nn.Sequential()
        model.add_module("blocks", nn.Sequential(*blocks))
        model.add_module(head, nn.Tanh())
        return model, torch.empty(ROWS, WIDTH, requires_grad=True)


def gain(change, figure):
    return getattr(change.after, figure) - getattr(change.before, figure)


def test_the_largest_change_comes_first_and_blocks_that_change_alike_share_a_row():
    found = fxcost.compare(analyze(*network(1024, 1024, 1024)), analyze(*network(2048, 2048, 8192)))
    flops = {change.name: gain(change, "flops") for change in found.modules}
    per_column = 3 * 2 * ROWS * WIDTH  # forward, and both products of backward
    assert {*list(flops)[:2]} == {"blocks.2.0", "blocks.2.1"} and flops["blocks.2.0"] == 7168 * per_column
    assert flops["blocks.0.0 and 1 like it"] == 2 * 1024 * per_column and flops["head"] == 0
    assert [change.name for change in found.op_types] == ["linear", "tanh"]


def test_the_rows_add_up_to_both_reports_when_modules_come_and_go():
    before, after = analyze(*network(512, 512)), analyze(*network(512, head="other"))
    found = fxcost.compare(before, after)
    for rows in (found.modules, found.op_types):
        for side, report in (("before", before), ("after", after)):
            assert sum(getattr(row, side).time for row in rows) == pytest.approx(report.step_time)
            assert sum(getattr(row, side).flops for row in rows) == report.forward.flops + report.backward.flops
            assert sum(getattr(row, side).saved for row in rows) == report.memory.saved


def test_plans_do_the_same_work_however_they_share_it():
    plan = functools.partial(fxcost.plan, *network(512, 512), device="h100", measurements=None)
    found = fxcost.compare(plan(ranks=2, microbatches=4), plan(ranks=1, data_parallel=2, microbatches=1))
    linear = next(change for change in found.op_types if change.name == "linear")
    assert linear.before.flops == linear.after.flops == 4 * 3 * 2 * ROWS * WIDTH * 512
    assert "2×1×1 → 1×2×1" in str(found) and "4 of size 2048 → 1 of size 4096" in str(found)


def row(comparison, name):
    return next(line for line in str(comparison).splitlines() if line.startswith(name)).removeprefix(name).split()


def test_a_plans_recomputation_and_waiting_have_rows_and_the_rows_add_up_to_the_step():
    plan = functools.partial(fxcost.plan, *network(512, 512), device="h100", ranks=2, microbatches=4, schedule="gpipe")
    before, after = plan(recompute="none"), plan(recompute="full")
    found = fxcost.compare(before, after)
    again = 4 * sum(stage.recompute for stage in after.stages) / 2
    assert again > 0 and row(found, "(planned recomputation)")[:4] == ["0", "s", *format_seconds(again).split()]
    assert " ".join(row(found, "total")[:4]) == f"{format_seconds(before.step_time)} {format_seconds(after.step_time)}"
    assert row(found, "(idle, waits and the rest)")
    assert "(planned recomputation)" in found._repr_html_().partition("By op")[0]  # in the chart above the tables


def test_inference_beside_training_reads_as_a_factor_and_has_no_optimizer():
    found = fxcost.compare(analyze(*network(512), backward=False), analyze(*network(512), optimizer="sgd"))
    assert row(found, "FLOPs")[0] == "3.00×" and row(found, "(optimizer)")[:2] == ["0", "s"]


def test_a_side_that_does_not_fit_is_named():
    text = str(fxcost.compare(analyze(*network(2**22)), analyze(*network(64))))
    assert "Before: it does not fit" in text and "After: it" not in text


def test_blocks_whose_names_end_in_their_number_share_a_row():
    def named(width):
        layers = {name: nn.Linear(width, width) for name in ("layer_0", "layer_1", "fc1", "fc2")}
        return analyze(nn.Sequential(collections.OrderedDict(layers)), torch.ones(2, width, requires_grad=True))

    assert {change.name for change in fxcost.compare(named(4), named(8)).modules} == {"layer_*", "fc1", "fc2"}


def test_a_result_beside_itself_has_no_change():
    report = analyze(*network(64))
    assert "No op has changed" in str(fxcost.compare(report, report))


def test_names_stay_text(tmp_path):
    name = "<script>|[red]\x1b"
    found = fxcost.compare(analyze(*network(64)), analyze(*network(64, head=name)))
    for suffix in ("html", "md"):
        found.save(tmp_path / f"c.{suffix}")
    page = (tmp_path / "c.html").read_text("utf-8")
    assert "<script>" not in page + (tmp_path / "c.md").read_text("utf-8") and html.escape("<script>|[red]") in page
    assert "<script>|[red]" in str(found) and "\x1b" not in str(found)


def test_what_cannot_be_compared_is_refused(tmp_path):
    report, plan = FIXTURES / "report-v1.json", FIXTURES / "plan-v1.json"
    with pytest.raises(UsageError, match="two reports, or two plans"):
        fxcost.compare(report, plan)
    with pytest.raises(UsageError, match="not a Linear"):
        fxcost.compare(report, nn.Linear(1, 1))
    with pytest.raises(FormatError, match="one report or plan"):
        fxcost.compare(report, report).save(tmp_path / "c.csv")


def test_the_command_needs_no_torch_and_spares_its_inputs(tmp_path):
    def run(*arguments):
        code = "import sys; sys.modules['torch'] = None; from fxcost.cli.main import main; sys.exit(main(sys.argv[1:]))"
        return subprocess.run([sys.executable, "-c", code, "compare", *arguments], capture_output=True, text=True)

    plan = str(FIXTURES / "plan-v1.json")
    done = run(plan, plan, "-o", str(tmp_path / "c.html"))
    assert done.returncode == 0 and "Step time" in done.stdout and (tmp_path / "c.html").exists(), done.stderr
    assert "would be overwritten" in run(plan, plan, "-o", plan).stderr
