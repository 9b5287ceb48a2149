import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fxcost import FxcostError
from fxcost.errors import FxcostWarning
from fxcost.hardware import store
from fxcost.hardware.catalogue import resolve_device
from fxcost.hardware.store import Store

FIXTURE = Path(__file__).with_name("measurements-v1.json")
H100, A100 = resolve_device("h100"), resolve_device("a100")


def test_times_are_kept_by_device_and_release(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Store("auto").for_planning(H100) == {}
    Store("auto").add(H100, {"a": 1.0, "b": 2.0})
    Store("auto").add(A100, {"a": 5.0})
    Store("auto").add(H100, {"b": 3.0})
    assert Store("auto").for_planning(resolve_device("NVIDIA H100 80GB HBM3")) == {"a": 1.0, "b": 3.0}
    assert Store("auto").for_planning(A100) == {"a": 5.0}
    monkeypatch.setattr(store, "torch_release", lambda: "9.0.0")
    assert Store("auto").for_planning(H100) == {}


def test_a_named_file_may_come_from_another_release_and_says_so():
    with pytest.warns(FxcostWarning, match=r"torch 2\.9\.1"):
        assert list(Store(FIXTURE).for_planning(H100).values()) == [0.25]
    with pytest.warns(FxcostWarning, match=r"nothing for a100-80gb.*It holds: h100"):
        assert Store(FIXTURE).for_planning(A100) == {}
    with pytest.raises(FxcostError, match="no measurements file"):
        Store(FIXTURE.with_name("absent.json")).for_planning(H100)


def test_two_writers_lose_nothing(tmp_path):
    code = """
import sys
from fxcost.hardware import catalogue, store
store.torch_release = lambda: sys.argv[3]
for n in range(40):
    store.Store(sys.argv[1]).add(catalogue.resolve_device("h100"), {f"{sys.argv[2]}{n}": 1.0})
"""
    path = tmp_path / "shared.json"
    writers = [subprocess.Popen([sys.executable, "-c", code, path, name, store.torch_release()]) for name in "ab"]
    assert [writer.wait(timeout=120) for writer in writers] == [0, 0]
    assert len(Store(path).current(H100)) == 80


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    mine = Store(tmp_path / "mine.json")
    mine.add(H100, {"a": 1.0})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", interrupt)
        mine.add(H100, {"b": 1.0})
    mine.add(H100, {"c": 1.0})
    assert mine.current(H100) == {"a": 1.0, "c": 1.0}


def test_a_foreign_file_is_not_overwritten(tmp_path):
    path = tmp_path / "config.json"
    path.write_text('{"hidden_size": 8}')
    with pytest.raises(FxcostError, match=r"not an fxcost\.measurements"):
        Store(path).add(H100, {"a": 1.0})
    assert path.read_text() == '{"hidden_size": 8}'


@settings(max_examples=100)
@given(at=st.integers(0, len(FIXTURE.read_text())), cut=st.integers(0, 30), text=st.sampled_from(["", "-", "0", "[]"]))
@pytest.mark.filterwarnings("ignore::fxcost.errors.FxcostWarning")
def test_a_damaged_file_gives_valid_times_or_our_error(at, cut, text, tmp_path):
    whole, path = FIXTURE.read_text(), tmp_path / f"{at}-{cut}-{text}.json"
    path.write_text(whole[:at] + text + whole[at + cut :])
    with contextlib.suppress(FxcostError):
        assert all(seconds > 0 for seconds in Store(path).for_planning(H100).values())
