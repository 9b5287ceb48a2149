"""Fine-tune a pretrained language model with LoRA, sharded. Kill it at any time: run again, it resumes.

torchrun --standalone --nproc-per-node 2 examples/finetune_lora.py --out run [--model NAME] [--text FILE] [--steps N]

Afterwards `peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter")` is the trained model.
"""

import argparse
import itertools
import pathlib
from pydoc_data.topics import topics

import peft
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader, DistributedSampler

import fxcost

BATCH, LONGEST, IGNORED = 8, 64, -100

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=pathlib.Path, required=True, help="a folder for the checkpoint and the adapter")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("--text", type=pathlib.Path, help="a sample on each line (default: Python's language reference)")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--save-every", type=int, default=5)
options = parser.parse_args()
checkpoint = options.out / "checkpoint"

dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
torch.manual_seed(0)

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
text = options.text.read_text() if options.text else "\n".join(topics.values())
lines = [line.strip() for line in text.splitlines() if len(line.split()) > 3]
samples = tokenizer(lines, truncation=True, max_length=LONGEST).input_ids
held_out, samples = samples[:BATCH], samples[BATCH:]


def collate(rows: list[list[int]]) -> dict:
    """Pads to the longest row. The target is each position's next token."""
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=IGNORED)
    inputs = {"input_ids": ids[:, :-1].clamp(min=0), "attention_mask": (ids[:, :-1] != IGNORED).long()}
    return {"kwargs": inputs, "target": ids[:, 1:].contiguous()}


def loss_fn(output: transformers.utils.ModelOutput, target: torch.Tensor) -> dict[str, torch.Tensor]:
    loss = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), target.flatten(), ignore_index=IGNORED)
    hits = output.logits.argmax(-1) == target
    return {"loss": loss, "accuracy": hits.sum() / (target != IGNORED).sum()}


config = transformers.AutoConfig.from_pretrained(options.model, use_cache=False)
with fxcost.MetaTensorMode():
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16)).train()

largest = collate([[0] * LONGEST] * BATCH)
plan = fxcost.plan(model, **largest, loss_fn=loss_fn, ranks=1, data_parallel=dist.get_world_size(), shard="full")
pipe = plan.pipeline(model, weights=options.model, local_batches=True)
optimizer = torch.optim.AdamW([each for each in pipe.parameters() if each.requires_grad], lr=2e-3)
scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, options.steps // 10, options.steps)


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def batches():
    sampler = DistributedSampler(samples, pipe.replicas, pipe.replica, drop_last=True)
    unused = torch.Generator()  # or starting an epoch would draw from the generator that dropout follows
    size = BATCH // pipe.replicas
    loader = DataLoader(samples, size, sampler=sampler, collate_fn=collate, drop_last=True, generator=unused)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader


def evaluate(when: str) -> None:
    model.eval()
    pipe.evaluate(**collate(held_out[pipe.replica :: pipe.replicas]))
    model.train()
    say(f"held out, {when}: loss {pipe.metrics['loss']:.5f}  accuracy {pipe.metrics['accuracy']:.3f}")


done = 0
if (checkpoint / ".metadata").exists():
    extra = pipe.load_checkpoint(checkpoint, optimizer)
    scheduler.load_state_dict(extra["scheduler"])
    done = extra["step"]
    say(f"resumed after step {done}")
else:
    evaluate("before")

for step, batch in enumerate(itertools.islice(batches(), done, options.steps), done + 1):
    pipe.step(**batch)
    pipe.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if step % options.save_every == 0:
        pipe.save_checkpoint(checkpoint, optimizer, extra={"step": step, "scheduler": scheduler.state_dict()})
    say(f"step {step}: loss {pipe.metrics['loss']:.5f}  accuracy {pipe.metrics['accuracy']:.3f}")

evaluate("after")
pipe.save_weights(options.out / "adapter")
dist.destroy_process_group()
