import json
import subprocess
import sys

import pytest

import fxcost
from fxcost.cli.main import main
from fxcost.models import extras
from fxcost.records.units import format_bytes, format_count, format_seconds

CONFIG = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "vocab_size": 99}
CONFIG |= {"num_attention_heads": 4, "max_position_embeddings": 16}
FACTORIES = """
import torch
def bare(): return torch.nn.Linear(6, 4)
def with_example(): return bare(), torch.randn(2, 6)
def picky(): return torch.nn.Sequential(bare(), Positive()), torch.randn(2, 6)
class Positive(torch.nn.Module):
    def forward(self, x): return x[x > 0]
def broken(): raise KeyError("oops")
"""


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("fxcost.models.hugging_face.exists", lambda name: False)  # no test reaches the network
    (tmp_path / "mine.py").write_text(FACTORIES)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))

    def run(command, *more):
        return main([*command.split(), *more]), *capsys.readouterr()

    return run


def as_json(cli, command, *more):
    status, out, err = cli(command, *more, "--json")
    assert status == 0, err
    return json.loads(out)


@pytest.mark.parametrize(
    ("model", "params"),
    [
        ("llama-3-8b", 8_030_261_248),
        ("mixtral-8x7b", 46_702_792_704),
        ("gpt2", 124_439_808),
        ("bert-base", 109_514_298),
        ("t5-small", 60_506_624),
        ("resnet50", 25_557_032),
        ("vit_base_patch16_224", 86_567_656),
    ],
)
def test_models_by_name_have_their_published_sizes(cli, model, params):
    report = as_json(cli, f"analyze {model} --device h100")
    assert (report["params"], report["unknown_ops"]) == (params, {})
    assert report["memory"]["params"] == params * (2 if model.endswith("b") else 4)
    assert any(op["op"] == "cross_entropy" for op in report["ops"]) == (
        model not in ("resnet50", "vit_base_patch16_224")
    )


@pytest.mark.parametrize("model", ["resnet50", "vit_base_patch16_224", "gpt2"])
def test_a_plan_is_printed_saved_and_shown_again(cli, tmp_path, model):
    status, out, _ = cli(
        f"plan {model} --ranks 4 --device h100 --batch 32 --schedule 1f1b --microbatches 8 -o plan.json"
    )
    assert status == 0 and all(word in out for word in ("Layers", "Peak", "Step time", "Bubble", "MFU"))
    assert "\x1b" not in out and max(map(len, out.splitlines())) <= 80
    assert len(fxcost.load(tmp_path / "plan.json").stages) == 4
    assert cli("show plan.json")[:2] == cli("show plan.json")[:2] == (0, out)
    assert "<svg" in (tmp_path / "plan.html").read_text()
    (tmp_path / "plan.html").write_text("my own")
    assert cli("show plan.json")[0] == 1 and (tmp_path / "plan.html").read_text() == "my own"


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_llama_3_8b_is_planned_in_under_2_gb(tmp_path):
    code = "import sys; from fxcost.cli.main import main; main(sys.argv[1:]); print(open('/proc/self/status').read())"
    command = "plan llama-3-8b --ranks 8 --device h100 --batch 32 --seq 4096 -o plan.json"
    out = subprocess.run(
        [sys.executable, "-c", code, *command.split()], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    assert int(out.partition("VmHWM:")[2].split()[0]) * 1024 < 2e9
    assert len(fxcost.load(tmp_path / "plan.json").peak_memory) == 8


@pytest.mark.parametrize(
    "model", ["mine.py:with_example --batch 5", "mine:with_example --batch 5", "mine.py:bare --input 6 --batch 5"]
)
def test_factories(cli, model):
    report = as_json(cli, f"analyze {model} --dtype bf16")
    assert (report["forward"]["macs"], report["memory"]["params"]) == (5 * 24, 2 * 28)


def test_peoples_own_spellings(cli):
    first = as_json(cli, "analyze resnet18 --input 3x64x64 --dtype bf16 --device H100")
    second = as_json(cli, "analyze resnet18 --input 3,64,64 --dtype bfloat16 --device", "NVIDIA H100 80GB HBM3")
    assert first.pop("command") != second.pop("command") and first == second
    assert "in 74.5 GiB" in cli("analyze mine.py:with_example --max-batch --memory-limit 80GB")[1]
    assert "in 80.0 GiB" in cli("analyze mine.py:with_example --max-batch --memory-limit", "80 GiB")[1]


def test_a_config_as_windows_saves_it(cli, tmp_path):
    expected = as_json(cli, "analyze config.json")
    text = json.dumps({key.upper(): "Llama" if value == "llama" else value for key, value in CONFIG.items()}, indent=1)
    (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert as_json(cli, "analyze config.json") == expected
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"hiden_act": "relu"}))
    assert "no setting 'hiden_act'. Did you mean hidden_act?" in cli("analyze config.json")[2]
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"model_type": "qwen2", "head_dim": 8}))
    assert "no setting" not in cli("analyze config.json")[2]  # the model reads it, though its config has no default


def test_inference_depth_and_top(cli):
    report = as_json(cli, "analyze t5-small --seq 8 --inference")
    assert (report["backward"]["flops"], report["memory"]["saved"], report["memory"]["optimizer"]) == (0, 0, 0)
    shallow, deep = (cli(f"analyze config.json --depth {depth} --top {depth}")[1] for depth in (1, 5))
    assert (
        "q_proj" in deep and "×3" in deep and "layers\n" not in shallow and "q_proj " not in shallow.partition("Hot")[0]
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("analyze resnet51", "Did you mean"),
        ("analyze resnet18 --device h101", "h100"),
        ("plan config.json --ranks 2 --batch 4 --schedule 1f2b", "1f1b"),
        ("analyze resnet18 --batch 0", "--batch must be"),
        ("analyze config.json --seq -3", "--seq must be"),
        ("analyze gpt2 --seq 2000", "1024 positions"),
        ("analyze resnet18 --input 3xx2", "not a shape"),
        ("analyze resnet18 --input 4x64x64", "module 'conv1' (Conv2d) at "),
        ("analyze resnet18 --dtype bf17", "bf16"),
        ("analyze resnet18 --max-batch --memory-limit nan", "not a size"),
        ("analyze resnet18 --max-batch --memory-limit 24", '"24 GiB"'),
        ("plan config.json --ranks 1 --memory-limit 24", '"24 GiB"'),
        ("analyze mine.py:with_example --padded", "takes tokens"),
        ("analyze mine.py:with_example --tokens 1B", "takes tokens"),
        ("plan config.json --ranks 1 --max-seq --max-batch", "one at a time"),
        ("plan config.json --ranks 1 --seq 4,8 --json", "one size"),
        ("analyze mine.py:broken -o missing/x.json", "Cannot write"),
        ("analyze mine.py:broken -o x.pdf", ".html"),
        ("analyze mine.py:broken", "KeyError"),
        ("analyze mine.py:bar", "bare"),
        ("analyze mine.py:bare", "--input"),
        ("analyze other.py:bare", "no file"),
        ("analyze other.json", "Cannot read"),
        ("plan mine.py:with_example --ranks 5", "ranks"),
        ("plan config.json --ranks 2 --batch 4 --memory-limit 1kB", "fit"),
        ("show mine.py", "not JSON"),
        ("show config.json", "not an fxcost"),
    ],
)
def test_bad_input_gets_a_short_message(cli, command, message):
    status, out, err = cli(command)
    assert (status, out) == (1, "")
    assert message in err and err.startswith("fxcost: error: ") and "--debug" not in err and len(err.splitlines()) == 1


def test_debug_shows_the_traceback(cli):
    for command in ("analyze resnet51 --debug", "--debug analyze resnet51"):
        with pytest.raises(fxcost.FxcostError):
            cli(command)


@pytest.mark.parametrize("model", ["gpt2", "resnet50"])
def test_a_missing_extra_is_named(cli, monkeypatch, model):
    for module in (extras, "fxcost.models.loading"):
        monkeypatch.setattr(
            *([f"{module}.installed"] if isinstance(module, str) else [module, "installed"]), lambda _: None
        )
    assert "`models` extra" in cli(f"analyze {model}")[2]


def test_help_and_saved_files_need_no_torch(tmp_path):
    code = f"""
import contextlib, sys
from fxcost.cli.main import main
for command in ("--help", "plan --help", "show tests/fixtures/plan-v1.json -o {tmp_path}/x.html"):
    with contextlib.suppress(SystemExit):
        assert main(command.split()) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize(("variable", "coloured"), [("", True), ("NO_COLOR", False)])
def test_no_color_is_honoured(cli, monkeypatch, request, variable, coloured):
    monkeypatch.delenv("NO_COLOR", raising=False)
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", variable or "UNUSED": "1"}.items():
        monkeypatch.setenv(name, value)
    out = cli("show -o x.md", str(request.config.rootpath / "tests/fixtures/plan-v1.json"))[1]
    assert ("\x1b[34m" in out) == coloured


def test_a_model_that_reads_values_is_pointed_to_real_weights(cli):
    status, _, err = cli("analyze mine.py:picky")
    assert status == 1 and "--real" in err
    assert cli("analyze mine.py:picky --real -o out.json")[0] == 0
    assert fxcost.load("out.json").forward.macs == 2 * 6 * 4


@pytest.mark.parametrize("model", ["deeplabv3_mobilenet_v3_large", "ssdlite320_mobilenet_v3_large --real --inference"])
def test_torchvision_beyond_classification(cli, model):
    status, out, err = cli(f"analyze {model}")
    assert status == 0 and "Unknown op" not in out, err


def test_several_sizes_give_the_figures_of_each_alone(cli, tmp_path):
    status, out, err = cli("analyze config.json --device h100 --seq 8,1k --batch 1,3 -o sizes.html -o sizes.md")
    assert status == 0, err
    for batch, seq in ((1, 8), (3, 1024)):
        cli(f"analyze config.json --device h100 --seq {seq} --batch {batch} -o one.json")
        report = fxcost.load(tmp_path / "one.json")
        row = next(line for line in out.splitlines() if line.split()[:2] == [str(batch), f"{seq:,}"])
        assert format_seconds(report.step_time) in row and format_bytes(report.memory.peak) in row
        assert format_count(batch * seq / report.step_time) in row
    assert "input_ids: i64[1,8]" in out
    assert (tmp_path / "sizes.html").read_text("utf-8").count("<circle") == 2 * 4


@pytest.mark.parametrize(
    "flags", ["--seq 8,16 --json", "--seq 8,16 --depth 2", "--batch 1,2 --max-batch", "--batch 1,2 -o x.json"]
)
def test_what_needs_one_size_refuses_several(cli, flags):
    status, out, err = cli(f"analyze config.json {flags}")
    assert (status, out) == (1, "") and flags.split()[2] in err.replace("x.json", "-o")
