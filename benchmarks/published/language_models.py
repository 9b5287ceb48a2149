"""Whole steps of language models: Hugging Face's Trainer (fms-acceleration), NeuSight, and MPT (llm-foundry)."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fxcost
from benchmarks.published.liger import cublas_workspace
from benchmarks.published.rows import MemoryRow, Row, TracedStep, analyze, cached, read_table, sample_of, traced_step
from fxcost.hardware.catalogue import resolve_device

_WEIGHT, _MPT_WEIGHT = 10.0, 5.0  # beside a timm model's: there are few of these rows
_SANTACODER = {"n_embd": 2048, "n_layer": 24, "n_head": 16, "n_inner": 8192, "vocab_size": 49280, "n_positions": 2048}
_LORA_RANK, _MPT_VOCABULARY = 16, 50_368


def rows(folder: Path, cache: Path | None) -> Iterator[Row]:
    device = resolve_device("a100-80gb")
    for row, name, step, _ in _trainer_runs(folder, cache):
        seconds = float(row["seconds_100_steps"]) / 100
        sample = sample_of([step.forward, step.backward], device, seconds, _WEIGHT, update=step.update)
        yield Row("hf-trainer", device, row["model"], name, sample)
    yield from _neusight_rows(folder, cache)
    yield from _mpt_rows(folder, cache)


def memory_rows(folder: Path, cache: Path | None) -> Iterator[MemoryRow]:
    workspace = cublas_workspace(resolve_device("a100-80gb"))
    for row, name, _, peak in _trainer_runs(folder, cache):
        yield MemoryRow(
            "hf-trainer", name.rpartition(" ")[0], name, float(row["peak_allocated_bytes"]), peak + workspace
        )


def _trainer_runs(folder: Path, cache: Path | None) -> Iterator[tuple[dict[str, str], str, TracedStep, int]]:
    """The runs on one GPU that finished. Those on two are sharded."""
    for row in read_table(folder / "hf-trainer-a100.csv"):
        if row["gpus"] == row["finished"] == "1":
            model, method, batch = row["model"].rpartition("/")[2], row["method"], int(row["batch_per_gpu"])
            name = f"{model} {method} {batch}"
            yield row, name, *cached(cache, name, functools.partial(_trainer_step, model, method, batch))


class _Lora(nn.Module):
    """As PEFT adds it: fp32 matrices beside a frozen 16-bit layer."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base, self.dropout = base, nn.Dropout(0.1)
        self.down, self.up = (
            nn.Linear(base.in_features, _LORA_RANK, False),
            nn.Linear(_LORA_RANK, base.out_features, False),
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.base(x) + self.up(self.down(self.dropout(x.float()))) * 2.0).to(x.dtype)


def _trainer_step(name: str, method: str, batch: int) -> tuple[TracedStep, int]:
    model, inputs, loss = trainer_workload(name, method, batch)
    device = resolve_device("a100-80gb")
    report = analyze(model, (), inputs, device=device, **loss)
    return traced_step(report, device), report.memory.peak


def trainer_workload(name: str, method: str, batch: int) -> tuple[nn.Module, dict[str, Any], dict[str, Any]]:
    """The model, its inputs, and the options that give it a loss."""
    import transformers

    if "santacoder" in name:
        config, length = transformers.GPTBigCodeConfig(**_SANTACODER), 2048
    elif name.startswith("Mistral-7B"):
        config, length = transformers.MistralConfig(sliding_window=None), 4096
    elif name.startswith("Mixtral-8x7B"):
        config, length = transformers.MixtralConfig(), 4096
    else:
        raise SystemExit(f"hf-trainer-a100.csv has the model {name}, which this benchmark cannot build.")
    with fxcost.MetaTensorMode():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        if method == "lora":
            model.requires_grad_(False).enable_input_require_grads()
            for layer in model.model.layers:
                for projection in ("q_proj", "k_proj", "v_proj", "o_proj"):
                    setattr(layer.self_attn, projection, _Lora(getattr(layer.self_attn, projection)))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    ids = torch.zeros(batch, length, dtype=torch.int64)
    inputs = {"input_ids": ids, "use_cache": False}
    if "santacoder" in name:
        return model, inputs, {"loss_fn": _loss_in_16_bits, "target": ids}
    return model, inputs | {"labels": ids}, {}


def _loss_in_16_bits(output: Any, ids: Tensor) -> Tensor:
    """The loss of this model in transformers 4.48, which did not yet widen its logits."""
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def _neusight_rows(folder: Path, cache: Path | None) -> Iterator[Row]:
    for row in read_table(folder / "hf-fp32-neusight.csv"):
        device, name = resolve_device(row["gpu"].replace("_", " ")), f"{row['model']} {row['batch']}"
        step = cached(cache, name, functools.partial(_neusight_step, row, device))
        # The forward times of this one card are erratic, so its backward alone is fitted.
        erratic = device.name == "a100-pcie"
        whole = sample_of(
            [step.forward, step.backward], device, float(row["total_ms"]) / 1e3, 0 if erratic else _WEIGHT
        )
        backward = sample_of([step.backward], device, float(row["backward_ms"]) / 1e3, _WEIGHT if erratic else 0)
        family = row["model"].partition("_")[0]
        yield Row("neusight", device, family, f"{name} {device.name}", whole)
        yield Row("neusight, backward alone", device, family, f"{name} {device.name}", backward)


def _neusight_step(row: dict[str, str], device: fxcost.Device) -> TracedStep:
    import transformers

    hidden, length, batch = int(row["hidden"]), int(row["seq"]), int(row["batch"])
    sizes = {"hidden_size": hidden, "num_hidden_layers": int(row["layers"]), "num_attention_heads": int(row["heads"])}
    sizes |= {"vocab_size": int(row["vocab"]), "max_position_embeddings": length}
    ids = torch.zeros(batch, length, dtype=torch.int64)
    inputs: dict[str, Any] = {"input_ids": ids, "labels": ids}
    if row["model"].startswith("bert"):
        config = transformers.BertConfig(**sizes, intermediate_size=4 * hidden)
        inputs["next_sentence_label"] = torch.zeros(batch, dtype=torch.int64)
    else:
        config = transformers.GPT2Config(**sizes, use_cache=False)
    with fxcost.MetaTensorMode():
        model = transformers.AutoModelForPreTraining.from_config(config, attn_implementation="eager").train()
    return traced_step(analyze(model, (), inputs, device=device, optimizer=None), device)


class _MptBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, 2))
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # the nearest to its kernel of 2023, which is written for Ampere
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Mpt(nn.Module):
    def __init__(self, width: int, heads: int, layers: int, recomputes: bool) -> None:
        super().__init__()
        self.embed, self.norm, self.recomputes = nn.Embedding(_MPT_VOCABULARY, width), nn.LayerNorm(width), recomputes
        self.blocks = nn.ModuleList(_MptBlock(width, heads) for _ in range(layers))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return F.cross_entropy(F.linear(self.norm(x), self.embed.weight).flatten(0, 1), ids.flatten())


def hides_its_gathers(row: dict[str, str]) -> bool:
    """Of MPT's runs, those on one machine with 12,288 tokens or more at a time, in sequences that are short."""
    wanted = (row["gpus"], row["precision"], row["offload"]) == ("8", "amp_bf16", "0")
    length = int(row["seq"])
    return wanted and length <= 2048 and int(row["micro_batch"]) * length >= 12_288 and int(row["hidden"]) >= 2048


def _mpt_rows(folder: Path, cache: Path | None) -> Iterator[Row]:
    """The only long 16-bit steps on an H100."""
    for row in read_table(folder / "mpt-fsdp.csv"):
        length, batch, repeats = int(row["seq"]), int(row["micro_batch"]), int(row["accumulation"])
        if hides_its_gathers(row):
            device, name = resolve_device(row["gpu"]), f"mpt-{row['model']} {batch} {length} {row['gpu']}"
            step = cached(cache, name, functools.partial(_mpt_step, row, device))
            seconds = repeats * batch * length / float(row["tokens_s_gpu"])
            weight = _MPT_WEIGHT if device.name == "h100" else 0  # the A100 has better rows, and these check the method
            update = step.update[0] // 8, step.update[1]
            sample = sample_of([step.forward, step.backward], device, seconds, weight, repeats=repeats, update=update)
            yield Row("mpt", device, f"mpt-{row['model']}", name, sample)


def _mpt_step(row: dict[str, str], device: fxcost.Device) -> TracedStep:
    with fxcost.MetaTensorMode():
        model = Mpt(int(row["hidden"]), int(row["heads"]), int(row["layers"]), row["checkpointing"] == "1")
        ids = torch.empty(int(row["micro_batch"]), int(row["seq"]), dtype=torch.int64)
    return traced_step(analyze(model, ids, device=device, autocast=torch.bfloat16), device)
