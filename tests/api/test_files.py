"""Saved reports and plans. The fixtures are files of released versions, and are never regenerated."""

import contextlib
import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fxcost
from fxcost.errors import FormatError
from fxcost.records import files
from tests import zoo

FIXTURES = Path(__file__).parent.parent / "fixtures"
KINDS = ["report-v1.json", "plan-v1.json"]


def test_a_report_comes_back_whole(tmp_path):
    report = fxcost.analyze(*zoo.build("t5"), device="h100")
    report.save(tmp_path / "report.json")
    loaded = fxcost.load(tmp_path / "report.json")
    assert loaded._record == report._record and str(loaded) == str(report) and loaded.graph_module is None
    with pytest.raises(fxcost.FxcostError, match="holds no model"):
        loaded.max_batch()


@pytest.mark.parametrize("name", [*KINDS, "plan-v1-mesh.json"])
def test_released_files_open_whole(name, tmp_path):
    def assert_within(old, new):
        if isinstance(old, dict):
            for key in old.keys() - {"version"}:
                assert_within(old[key], new[key])
        elif isinstance(old, list):
            for pair in zip(old, new, strict=True):
                assert_within(*pair)
        else:
            assert old == new

    fxcost.load(FIXTURES / name).save(tmp_path / name)
    assert_within(json.loads((FIXTURES / name).read_text()), json.loads((tmp_path / name).read_text()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: "", "cut short"),
        (lambda text: "[" * 100_000, "not JSON"),
        (lambda text: "[1]", "not an fxcost"),
        (lambda text: text.replace('"version":1', '"version":99', 1), "Upgrade fxcost"),
        (lambda text: text.replace('"step_time"', '"steptime"', 1), "missing required field `step_time`"),
        (lambda text: text.replace('"macs"', '"mac"', 1), "unknown key 'mac'"),
        (lambda text: text.replace('"macs":', '"macs":true,"x":', 1), r"Expected `int`, got `bool`.*forward\.macs"),
        (lambda text: text.replace('"time":', '"time":NaN,"time":', 1), "NaN is out of range"),
        (lambda text: text.replace('"time":', '"time":1e999,"time":', 1), "1e999 is out of range"),
    ],
)
@pytest.mark.parametrize("name", KINDS)
def test_a_bad_file_is_explained(name, change, message, tmp_path):
    (tmp_path / name).write_text(change((FIXTURES / name).read_text()))
    with pytest.raises(FormatError, match=message):
        fxcost.load(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_any_editor_s_file_keeps_huge_counts_and_odd_names(encoding, tmp_path):
    body = json.loads((FIXTURES / KINDS[0]).read_text())
    body |= {"params": 2**80 + 1, "model": "a\udc80\0é", "unknown_ops": {"\ud800": 2**70}}
    (tmp_path / "x.json").write_text(json.dumps(body, indent=1), encoding, newline="\r\n")
    fxcost.load(tmp_path / "x.json").save(tmp_path / "x.json")
    saved = json.loads((tmp_path / "x.json").read_text())
    assert all(saved[key] == body[key] for key in ("params", "model", "unknown_ops"))


def test_a_pickle_is_not_run_and_a_huge_file_is_not_read(tmp_path, monkeypatch):
    (tmp_path / "x.json").write_bytes(b"\x80\x02cos\nmkdir\n(V" + str(tmp_path / "ran").encode() + b"\ntR.")
    with pytest.raises(FormatError):
        fxcost.load(tmp_path / "x.json")
    assert not (tmp_path / "ran").exists()
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 100)
    with pytest.raises(FormatError, match="above the limit"):
        fxcost.load(FIXTURES / KINDS[0])


@settings(max_examples=300)
@given(st.sampled_from(KINDS), st.data())
def test_a_mutated_file_is_refused_or_can_be_shown(tmp_path_factory, name, data):
    body = holder = json.loads((FIXTURES / name).read_text())
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 5))):
            break
        holder = holder[key]
    value = data.draw(
        st.sampled_from([..., None, -1, 0, 10**30, 10**400, 1e-320, float("nan"), "", "x.y", [], {}, True])
    )
    if value is ...:
        del holder[key]
    else:
        holder[key] = value
    folder = tmp_path_factory.getbasetemp()
    (folder / name).write_text(json.dumps(body))
    with contextlib.suppress(FormatError):
        result = fxcost.load(folder / name)
        assert str(result) and repr(result)
        for suffix in ("html", "md", "csv", "dot"):
            result.save(folder / f"mutated.{suffix}")


def test_an_interrupted_save_keeps_the_old_file(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (tmp_path / "x.json").write_text("old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fxcost.load(FIXTURES / KINDS[0]).save(tmp_path / "x.json")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("x.json", "old")]
