"""Fine-tune the pretrained distilgpt2 in a pipeline. No process ever holds the whole model.

torchrun --standalone --nproc-per-node 2 examples/finetune_distilgpt2.py [--text FILE] [--steps N]
"""

import argparse
import pathlib
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fxcost

NAME, BATCH, LENGTH = "distilbert/distilgpt2", 8, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=pathlib.Path, help="to train on (default: Python's own language reference)")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--checkpoint", help="a folder to save to at the end")
options = parser.parse_args()

dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
torch.manual_seed(0)  # every rank must draw the same batches

text = options.text.read_text() if options.text else "\n".join(topics.values())
tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids)
rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
rows = rows[torch.randperm(len(rows))]
held_out, rows = {"input_ids": rows[:BATCH], "labels": rows[:BATCH]}, rows[BATCH:]

with fxcost.MetaTensorMode():
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(NAME, use_cache=False)).train()
plan = fxcost.plan(model, kwargs=held_out, ranks=dist.get_world_size())
pipe = plan.pipeline(model, weights=NAME)
optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-4)


def say(message: object) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def held_out_loss() -> float:
    model.eval()
    loss = pipe.evaluate(kwargs=held_out)
    model.train()
    return float(loss)


say(plan)
before = held_out_loss()
for step in range(options.steps):
    ids = rows[torch.randint(len(rows), (BATCH,))]
    loss = pipe.step(kwargs={"input_ids": ids, "labels": ids})
    norm = pipe.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    say(f"step {step:3}  loss {loss:.3f}  gradient norm {norm:.2f}")
say(f"held-out loss: {before:.3f} before, {held_out_loss():.3f} after")
if options.checkpoint:
    pipe.save_checkpoint(options.checkpoint, optimizer)
dist.destroy_process_group()
