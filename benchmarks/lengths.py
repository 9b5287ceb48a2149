"""What a new length of batch costs a pipeline, and what a second epoch over the same lengths traces.

python -m benchmarks.lengths [--quick] [--peer FOLDER]

A 12-layer Llama trains on two CPU processes, on padded batches of 200 distinct lengths in a random order. FOLDER holds
another version of fxcost, such as a checkout of the last release, which then runs the same. Times are the processor
seconds of the first rank, which are less disturbed by other work than the clock's.
"""

import argparse
import itertools
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import time

import torch
import transformers

import fxcost
from fxcost.runtime.launch import run_locally

BATCH, SHORTEST, VOCABULARY = 4, 8, 256


def padded(length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(VOCABULARY, (BATCH, length))
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (BATCH, 1))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def one_rank(count: int, layers: int) -> dict[str, float]:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": VOCABULARY}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes))
    forwards = itertools.count()  # the model's own code runs only when it is traced

    def count_forward(*_: object) -> None:
        next(forwards)

    model.register_forward_pre_hook(count_forward)
    choices = {"ranks": 2, "microbatches": 2, "schedule": "1f1b", "device": "cpu", "measurements": None}
    pipe = fxcost.plan(model, kwargs=padded(SHORTEST + count), **choices).pipeline(model)

    def seconds(length: int) -> float:
        batch, start = padded(length), time.process_time()
        pipe.step(kwargs=batch)
        return time.process_time() - start

    lengths = random.Random(0).sample(range(SHORTEST, SHORTEST + count), count)
    seconds(SHORTEST + count)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    pairs = [(seconds(length), seconds(length)) for length in lengths]
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
    before = next(forwards)
    again = [seconds(length) for length in lengths]
    return {
        "step": statistics.mean(known for _, known in pairs),
        "new": statistics.mean(first - known for first, known in pairs),
        "again": statistics.mean(again),
        "traces": next(forwards) - before - 1,
        "grown": grown / (2**20 if sys.platform == "darwin" else 2**10),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="6 lengths of a 2-layer model")
    parser.add_argument("--lengths", type=int, default=200)
    parser.add_argument("--peer", help="a folder that holds another fxcost")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    size = (6, 2) if options.quick else (options.lengths, 12)
    rows = {"this version": run_locally(one_rank, 2, *size, start_method="fork")[0]}
    if options.json:
        return print(json.dumps(rows["this version"]))
    if options.peer:
        command = [sys.executable, __file__, "--json", "--quick" if options.quick else f"--lengths={options.lengths}"]
        printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": options.peer}, text=True)
        rows["the peer"] = json.loads(printed.splitlines()[-1])
    print(f"{size[0]} lengths     a step   a new length adds   second epoch: a step, traces   peak memory grew by")
    for name, row in rows.items():
        print(
            f"{name:<14}{row['step']:6.3f} s{row['new']:18.3f} s{row['again']:21.3f} s{row['traces']:8}"
            f"{row['grown']:18.0f} MiB"
        )
    if options.peer:
        print(f"A new length costs {rows['this version']['new'] / rows['the peer']['new']:.2f} of the peer's.")


if __name__ == "__main__":
    main()
