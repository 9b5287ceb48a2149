"""Predictions for `fuse=True` beside published gains. Nothing here is fitted, and nothing runs a kernel.

python -m benchmarks.published.fused FOLDER      the folder that holds vocab-parallel-a100.csv
"""

import statistics
import warnings
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import fxcost
from benchmarks.options import parse_with_tables, parser_of
from benchmarks.published.rows import read_table
from fxcost.passes import FuseKernels

EIGHT_RANKS = {"ranks": 8, "measurements": None}


def llama(vocabulary: int, width: int, inner: int, layers: int, heads: int, key_heads: int) -> torch.nn.Module:
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    with torch.device("meta"):
        config = LlamaConfig(**sizes, num_attention_heads=heads, num_key_value_heads=key_heads, use_cache=False)
        return LlamaForCausalLM(config).bfloat16()


def tokens(batch: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.zeros(batch, length, dtype=torch.long, device="meta")
    return {"input_ids": ids, "labels": ids}


def compiled_llama(layers: int) -> None:
    model = llama(128256, 4096, 14336, layers, 32, 8)
    eager, fused = (
        fxcost.analyze(model, (), tokens(1, 8192), device="h100", optimizer=None, measurements=None, fuse=fuse)
        for fuse in (False, True)
    )
    print("Llama-3-8B, 8,192 tokens on an H100")
    for name, report in (("eager", eager), ("fused", fused)):
        gain, peak = eager.step_time / report.step_time, report.memory.peak / 2**30
        print(f"  {name}: {report.step_time:.3f} s ({gain:.2f}×), {peak:.0f} GiB")


def balance(layers: int) -> None:
    model = llama(262144, 896, 4864, layers, 14, 2)
    for name, options in (("whole", {"passes": FuseKernels()}), ("in pieces", {"fuse": True})):
        plan = fxcost.plan(model, (), tokens(64, 4096), device="h100", stages_per_rank=1, **EIGHT_RANKS, **options)
        times = [stage.time for stage in plan.stages]
        slowest = max(times) / statistics.mean(times)
        print(f"262k head {name}: slowest stage {slowest:.3f}× the mean, {plan.step_time:.3f} s")


def vocabulary_parallel(folder: Path) -> None:
    """The published runs have Megatron's fused kernels, so both plans have ours. They are fp16, and these bf16."""
    rows = [row for row in read_table(folder / "vocab-parallel-a100.csv") if row["seq"] == "2048"]
    print("| Vocabulary | Published | Predicted |\n|---|---|---|")
    for vocabulary in dict.fromkeys(row["vocab"] for row in rows):
        own = {row["method"]: row for row in rows if row["vocab"] == vocabulary}
        row, dropouts = own["redis"], dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        plain = {"tie_word_embeddings": False, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0, **dropouts}
        sizes = {"n_embd": int(row["hidden"]), "n_layer": int(row["layers"]), "n_head": int(row["heads"])}
        with torch.device("meta"):
            config = GPT2Config(vocab_size=int(vocabulary), n_positions=2048, **sizes, **plain)
            model = GPT2LMHeadModel(config).bfloat16()
        batch = int(row["global_batch"])
        common = {"device": "a100", "schedule": "1f1b", "microbatches": batch, "recompute": "none", **EIGHT_RANKS}
        whole = fxcost.plan(model, (), tokens(batch, 2048), split="whole-blocks", passes=FuseKernels(), **common)
        spread = fxcost.plan(model, (), tokens(batch, 2048), fuse=True, **common)
        published = float(own["vocab-1"]["mfu_percent"]) / float(row["mfu_percent"])
        print(f"| {int(vocabulary):,} | {published:.2f}× | {whole.step_time / spread.step_time:.2f}× |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    args = parse_with_tables(parser_of(__doc__))
    compiled_llama(layers=1 if args.quick else 32)
    balance(layers=2 if args.quick else 24)
    vocabulary_parallel(args.folder)
