"""The package as a user gets it: from a wheel or a git URL, away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FACTORY = """
import torch
def model():
    return torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))), torch.ones(8, 64)
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_the_main_job(python, folder, **options):
    (folder / "mine.py").write_text(FACTORY)
    (folder / "passes.py").write_text("raise SystemExit('the user\\'s own passes.py was imported')")
    command = "-m fxcost plan mine.py:model --ranks 2 --device h100 -o plan.html"
    assert "Bubble" in run(python, *command.split(), cwd=folder, **options)
    assert "function drawTimeline" in (folder / "plan.html").read_text()


def test_the_wheel_holds_everything_and_needs_no_extra(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=source)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    wanted = [Path(top, name) for top, _, names in os.walk(source / "fxcost", followlinks=True) for name in names]
    assert [path for path in wanted if not (site / path.relative_to(source)).exists()] == []
    for extra in ("torchvision", "timm", "transformers"):
        (site / f"{extra}.py").write_text(f"raise SystemExit('{extra} was imported')")
    run_the_main_job(sys.executable, tmp_path, env=os.environ | {"PYTHONPATH": str(site)})


@pytest.mark.sweep
@pytest.mark.timeout(1800)
def test_a_fresh_environment_from_a_git_url(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    run(tmp_path / "env/bin/pip", "install", f"git+{ROOT.as_uri()}")
    run_the_main_job(tmp_path / "env/bin/python", tmp_path)
    refusal = subprocess.run([tmp_path / "env/bin/fxcost", "analyze", "gpt2"], capture_output=True, text=True)
    assert refusal.returncode == 1 and "`models` extra" in refusal.stderr
