import contextlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fxcost import Device, FxcostError
from fxcost.hardware.catalogue import catalogue, resolve_device
from fxcost.hardware.device import factors_of
from fxcost.hardware.device_file import write_device

TEXT = Path(__file__).with_name("device-v1.toml").read_text()
EXPECTED = Device(
    "rtx6000-ada",
    memory=48 * 2**30,
    bandwidth=960e9,
    flops={"fp32": 91.1e12, "bf16": 364e12},
    capability=(8, 9),
    units=142,
    per_machine=4,
    link_bandwidth=24e9,
    link_latency=15 * 1e-6,
    network_bandwidth=12.5e9,
)


def read(folder, content):
    path = folder / "mine.toml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return resolve_device(str(path))


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("memory", "Memory").replace("[flops]", "[FLOPS]").replace("bf16", "BFloat16"),
        TEXT.replace('"960 GB/s"', "960e9").replace('"8.9"', "8.9").replace("link_latency", "link-latency"),
        TEXT.replace("Gbit/s", "Gb/s").replace("TFLOP/s", "tflops").replace("15 us", "15µs"),
        TEXT.split("\n", 2)[2],
        TEXT.replace(" ", "\N{NO-BREAK SPACE}").replace("142", '"142"'),
    ],
    ids=["plain", "windows", "utf-16", "case", "numbers", "units", "no header", "pasted"],
)
def test_files_as_people_write_them(content, tmp_path):
    assert read(tmp_path, content) == EXPECTED


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("bandwidth =", "bandwith =", "'bandwith'.*Did you mean bandwidth"),
        ('"960 GB/s"', "960", "with its unit"),
        ('"48 GiB"', "48", "Give its unit"),
        ('"15 us"', "15", "Give its unit"),
        ('"364 TFLOP/s"', "364", "with its unit"),
        ('"960 GB/s"', "-1e9", "positive"),
        ('"960 GB/s"', "960 GB/s", "in quotes"),
        ('memory = "48 GiB"', "", "'memory' is missing"),
        ("units = 142", "units = 142\nUnits = 1", "twice"),
        ("units = 142", "power_limit = 500", "share above 0 and up to 1"),
        ("units = 142", 'dispatch_share = "0%"', "share above 0"),
        ("units = 142", 'fused_accumulation = "maybe"', "true or false"),
        ("version = 1", "version = 3", "Upgrade"),
        ("fxcost.device", "other", "not an fxcost.device"),
    ],
)
def test_mistakes_are_named(old, new, words, tmp_path):
    with pytest.raises(FxcostError, match=f"mine.toml.*{words}"):
        read(tmp_path, TEXT.replace(old, new))


def test_a_written_device_reads_back_and_never_when_cut_short(tmp_path):
    path = tmp_path / "out.toml"
    for device in (*catalogue().values(), resolve_device("cpu")):
        write_device(device, path)
        assert resolve_device(path) == device
    whole = path.read_text().rstrip()
    for length in range(0, len(whole), 7):
        with pytest.raises(FxcostError):
            read(tmp_path, whole[:length])


@settings(max_examples=200)
@given(
    line=st.integers(0, TEXT.count("\n") - 1),
    value=st.sampled_from(["nan", "inf", "-1", "0", "true", '""', "[]", "[1, 2]", "{a = 1}", "1979-05-27", "9" * 400])
    | st.text(max_size=5).map('"{}"'.format),
)
def test_any_value_gives_a_device_or_our_error(line, value, tmp_path):
    lines = TEXT.split("\n")
    lines[line] = f"{lines[line].partition('=')[0].strip('[]')}= {value}"
    with contextlib.suppress(FxcostError):
        device = read(tmp_path, "\n".join(lines))
        assert min(device.usable_memory, device.bandwidth, device.peak_flops("bf16")) > 0


def test_the_factors_of_a_first_version_file_keep_their_meaning(tmp_path):
    """Its launch time was that of every op, and its softmax had all passes in it."""
    text = (
        'memory = "48 GiB"\nbandwidth = 1e12\n[flops]\nfp32 = 1e13\n[factors]\nlaunch = 2e-5\nsoftmax = 2\nmatmul = 1.5'
    )
    for version in (1, 2):
        (tmp_path / f"{version}.toml").write_text(f"version = {version}\n{text}")
    old, new = (factors_of(resolve_device(tmp_path / f"{version}.toml")) for version in (1, 2))
    assert (old["launch"], old["library"], old["softmax_passes"], old["matmul_fp32"]) == (2e-5, 0, 0, 1.5)
    assert min(new["library"], new["softmax_passes"], old["norm_passes"]) > 0
