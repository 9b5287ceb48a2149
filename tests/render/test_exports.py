import csv
import json
import re
import shutil
from xml.etree import ElementTree

import networkx
import pytest
import torch
from torch import nn

import fxcost
from fxcost.records.units import format_seconds
from fxcost.render.dataflow import boxes_of
from fxcost.render.tables import stage_layers
from tests import zoo

NAMES = ['a->b<c>"d"', "</script><script>throw 1</script>", "=cmd|x", "[red]*x*&amp;\\N", "\x1b[2Jclear"]
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(100, 16), nn.ModuleList(Block() for _ in range(24))
        self.head = nn.Linear(16, 100)

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


IDS = torch.zeros(8, 5, dtype=torch.long)


def tower():
    return fxcost.analyze(Tower(), IDS, device="h100")


def oddly_named():
    model = nn.Sequential()
    for width, name in enumerate(NAMES, 4):
        model.add_module(name, nn.Linear(width, width + 1))
    return fxcost.analyze(model, torch.ones(2, 4), device="h100")


def saved(result, path):
    result.save(path)
    return path.read_text()


def test_an_embedding_24_blocks_and_a_head_are_three_boxes(tmp_path):
    flat = nn.Sequential(nn.Embedding(100, 16), *(Block() for _ in range(24)), nn.Linear(16, 100))
    for report in (tower(), fxcost.analyze(flat, IDS)):
        assert [box.repeats for box in boxes_of(report._record).visible()] == [1, 24, 1]
        boxes = re.findall(r'^n\d+ \[label="(.*?)\\n', saved(report, tmp_path / "x.dot"), re.MULTILINE)
        assert [name.endswith("×24") for name in boxes] == [False, True, False]
        assert str(report).count("×24") == 1


def test_blocks_with_ops_between_them_fold_too():
    blocks = nn.ModuleList(Block() for _ in range(6))

    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = blocks

        def forward(self, x):
            for block in self.blocks:
                x = x * block(x)
            return x

    assert [box.repeats for box in boxes_of(fxcost.analyze(Residual(), torch.ones(2, 16))._record).visible()] == [6]


class Pairs(nn.Module):
    """Two convolutions, each with its norm, after one that gives both an input with a gradient."""

    def __init__(self, first, second):
        super().__init__()
        self.stem = nn.Conv2d(3, 36, 1)
        self.conv1, self.bn1, self.conv2, self.bn2 = first, nn.BatchNorm2d(36), second, nn.BatchNorm2d(36)

    def forward(self, x):
        return self.bn2(self.conv2(self.bn1(self.conv1(self.stem(x)))))


def conv(size, **options):
    return nn.Conv2d(36, 36, size, padding=size // 2, **options)


def folds(model, example):
    """The folded boxes of the graph, and how many rows of the terminal's table are folded."""
    report = fxcost.analyze(model, example, device="h100")
    return [box.name for box in boxes_of(report._record).walk() if box.repeats > 1], str(report).count(" ×")


def test_only_equal_blocks_fold():
    image = torch.ones(64, 3, 64, 64)
    assert folds(Pairs(conv(3), conv(3)), image)[0] == ["conv1…conv2 ×2"]
    assert folds(Pairs(conv(1), conv(3)), image) == ([], 0)

    def block(activation, frozen=False):
        return nn.Sequential(nn.Linear(8, 8), activation).requires_grad_(not frozen)

    row = torch.ones(2, 8, requires_grad=True)
    assert folds(nn.Sequential(block(nn.ReLU()), block(nn.ReLU())), row) == (["0…1 ×2"], 1)
    assert folds(nn.Sequential(block(nn.ReLU()), block(nn.Tanh())), row) == ([], 0)
    assert folds(nn.Sequential(block(nn.ReLU()), block(nn.ReLU(), frozen=True)), row) == ([], 0)
    assert folds(nn.Sequential(nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)), row) == ([], 0)
    assert folds(nn.Sequential(nn.Conv2d(3, 36, 1), conv(3, stride=2), conv(3)), image) == ([], 0)


def test_the_chosen_plan_is_the_first_of_the_alternatives():
    plan = fxcost.plan(Tower(), IDS, ranks=2, device="h100", microbatches=4, schedule="1f1b")
    row = str(plan).partition("Alternatives")[2].splitlines()[3]
    assert row.split()[:2] == ["chosen", "1f1b"] and format_seconds(plan.step_time) in row and "1.00×" in row


def test_a_stage_names_the_members_of_a_dict_and_stars_the_side_on_which_one_goes_on():
    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({"a": Block(), "b": nn.Linear(16, 16)})

        def forward(self, x):
            return self.parts["b"](self.parts["a"](x))

    split = ["parts.a.up", "parts.a.down"]
    plan = fxcost.plan(Named(), torch.ones(2, 16), ranks=3, device="h100", microbatches=1, split=split)
    assert stage_layers(plan._record) == ["parts.a*", "*parts.a*", "*parts.a, parts.b"]
    assert "1 micro-batches" not in repr(plan) + str(plan)


def test_interleaved_plans_are_told_apart_by_their_stages_on_a_rank():
    plan = fxcost.plan(Tower(), IDS, ranks=2, device="h100", microbatches=4, schedule="interleaved", stages_per_rank=3)
    assert str(plan).partition("Alternatives")[2].splitlines()[3].split()[:3] == ["chosen", "interleaved/3", "2×1×1"]


@pytest.mark.parametrize(
    "name", [name if name == "llama" else pytest.param(name, marks=pytest.mark.sweep) for name in zoo.MODELS]
)
def test_the_parts_add_up_to_the_totals(name, tmp_path):
    report = fxcost.analyze(*zoo.build(name), device="h100")
    rows = list(csv.DictReader(saved(report, tmp_path / "x.csv").splitlines()))
    graph = report.to_networkx()
    assert networkx.is_directed_acyclic_graph(graph) and len(graph) == len(rows)
    for direction in ("forward", "backward"):
        totals = [
            sum(int(row[f"{direction}_flops"]) for row in rows),
            sum(getattr(kind, direction).flops for kind in report.op_types.values()),
            sum(data[direction].flops for _, data in graph.nodes(data=True)),
            sum(node.meta[direction].flops for node in report.graph_module.graph.nodes),
            sum(getattr(module, direction).flops for path, module in report.modules.items() if path and "." not in path)
            + sum(getattr(op, direction).flops for op in report.ops if not op.module),
        ]
        assert totals == [getattr(report, direction).flops] * 5
    for box in boxes_of(report._record).walk():
        assert not box.children or [box.start, *(c.end for c in box.children)] == [
            *(c.start for c in box.children),
            box.end,
        ]
    assert max(map(len, str(report).splitlines())) <= 80


@needs_graphviz
def test_names_stay_text_in_svg(tmp_path):
    report = oddly_named()
    texts = [
        node.text
        for node in ElementTree.fromstring(saved(report, tmp_path / "x.svg")).iter()
        if node.tag.endswith("text")
    ]
    assert set(NAMES[:4]) <= set(texts)
    report.save(tmp_path / "x.png")
    assert (tmp_path / "x.png").read_bytes().startswith(b"\x89PNG")


def test_names_stay_text_in_markdown_csv_and_the_terminal(tmp_path):
    from markdown_it import MarkdownIt

    report = oddly_named()
    tokens = MarkdownIt().enable("table").parse(saved(report, tmp_path / "x.md"))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert set(NAMES[:4]) <= {cell[0].content for cell in cells if len(cell) == 1 and cell[0].type == "text"}
    modules = [row["module"] for row in csv.DictReader(saved(report, tmp_path / "x.csv").splitlines())]
    assert modules == [NAMES[0], NAMES[1], "'=cmd|x", NAMES[3], "\\x1b[2Jclear"]
    assert "\x1b" not in str(report) and NAMES[3] in str(report) and NAMES[0] in str(report)


def test_graphviz_is_asked_for_where_it_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(fxcost.FxcostError, match="Install Graphviz"):
        tower().save(tmp_path / "x.svg")
    assert not list(tmp_path.iterdir())


def test_model_explorers_edges_lead_to_its_nodes(tmp_path):
    report = tower()
    nodes = json.loads(saved(report, tmp_path / "x.explorer.json"))["graphs"][0]["nodes"]
    found = {(edge["sourceNodeId"], node["id"]) for node in nodes for edge in node["incomingEdges"]}
    assert found == set(report.to_networkx().edges)
    assert "blocks/3/up" in {node["namespace"] for node in nodes}


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
def test_a_plan_exports_in_every_format(schedule, tmp_path):
    plan = fxcost.plan(Tower(), IDS, ranks=2, device="h100", microbatches=4, schedule=schedule)
    events = [
        event for event in json.loads(saved(plan, tmp_path / "x.trace.json"))["traceEvents"] if event["ph"] == "X"
    ]
    assert sum(event["dur"] for event in events) == pytest.approx(4e6 * sum(stage.time for stage in plan.stages))
    assert max(event["ts"] + event["dur"] for event in events) <= plan.step_time * 1e6 * 1.001
    assert saved(plan, tmp_path / "x.dot").count("style=dashed]") == sum(len(s.received) for s in plan.stages)
    assert "stage 1" in saved(plan, tmp_path / "x.dot") and "Bubble" in saved(plan, tmp_path / "x.md")
    assert {row["stage"] for row in csv.DictReader(saved(plan, tmp_path / "x.csv").splitlines())} >= {"0", "1"}
    assert "Timeline" in str(plan) and max(map(len, str(plan).splitlines())) <= 80
    with pytest.raises(fxcost.FxcostError, match="a report has none"):
        tower().save(tmp_path / "y.trace.json")


@pytest.mark.parametrize("microbatches", [4, 32, 64, 128])
def test_the_terminals_timeline_gives_each_kind_of_action_its_share(microbatches):
    ids = IDS[:1].repeat(microbatches, 1)
    plan = fxcost.plan(Tower(), ids, ranks=2, device="h100", microbatches=microbatches, schedule="1f1b")
    line = str(plan).partition("Timeline")[2].splitlines()[2][5:]
    for kind in "FB":
        busy = sum(action.end - action.start for action in plan.actions(1) if action.kind == kind)
        assert line.count(kind) == pytest.approx(len(line) * busy / plan.step_time, abs=1.5)
    assert microbatches < 32 or "B" * 5 not in line
