"""`examples/finetune_lora.py` under torchrun: killed, resumed, and opened with `from_pretrained`."""

import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import transformers

ROOT = Path(__file__).parents[2]
LINES = [line.strip() for line in topics["assignment"].splitlines() if len(line.split()) > 3]


def printed_by(folder, model, out, kill_at=None):
    """By what each line starts with, its loss and its accuracy."""
    import psutil

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", ROOT / "examples/finetune_lora.py", "--model", model, "--out", folder / out]
    command += ["--text", folder / "text.txt", "--steps=8", "--save-every=2"]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    settings = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    found = {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=settings) as run:
        launcher = psutil.Process(run.pid)
        try:
            for line in run.stdout:
                if match := re.fullmatch(r"(.*): loss (\S+)  accuracy (\S+)\n", line):
                    found[match[1]] = float(match[2]), float(match[3])
                if kill_at in found:
                    return found
            assert run.wait() == 0
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in (*launcher.children(), launcher):
                    process.kill()
    return found


def check(folder, model):
    peft = pytest.importorskip("peft")
    (folder / "text.txt").write_text("\n".join(LINES))
    killed = printed_by(folder, model, "run", kill_at="step 3")
    resumed = printed_by(folder, model, "run")
    assert "step 2" not in resumed and "step 8" in resumed
    assert resumed["held out, after"][0] < killed["held out, before"][0]

    trained = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "run/adapter")
    rows = [torch.tensor([row]) for row in transformers.AutoTokenizer.from_pretrained(model)(LINES[:8]).input_ids]
    logits = torch.cat([trained(row[:, :64]).logits[0, :-1] for row in rows]).detach()
    labels = torch.cat([row[0, 1:64] for row in rows])
    loss, accuracy = resumed["held out, after"]
    assert loss == pytest.approx(float(torch.nn.functional.cross_entropy(logits, labels)), abs=1e-4)
    assert accuracy == pytest.approx(float((logits.argmax(1) == labels).float().mean()), abs=1e-3)
    return killed | resumed


@pytest.mark.sweep
@pytest.mark.timeout(900)
def test_from_a_hub_name_a_resumed_run_is_the_unbroken_one(tmp_path):
    name = "distilbert/distilgpt2"
    assert check(tmp_path, name) == printed_by(tmp_path, name, "unbroken")
