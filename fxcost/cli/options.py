"""The flags that several commands share."""

import argparse
import re
import sys
from typing import Any

from fxcost.records import codec
from fxcost.records.files import check_writable
from fxcost.records.limits import whole_number

_MODEL = (
    "a preset (llama-3-8b, llama-3-70b, llama-3-405b, mixtral-8x7b, qwen3-30b-a3b, qwen2.5-vl-7b, gpt2, bert-base, "
    "t5-small); a torchvision or timm name; a Hugging Face name, folder or config, of transformers, peft or diffusers; "
    "file.py:factory or package.module:factory"
)


def add_model_arguments(parser: argparse.ArgumentParser, several_sizes: bool = False) -> None:
    """With `several_sizes`, --batch and --seq give lists."""
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    sizes = {
        "--batch": "samples in one step",
        "--seq": "tokens in a sample, as in 8192 or 8k (default: the model's own)",
    }
    for flag, meaning in sizes.items():
        if several_sizes:
            parser.add_argument(flag, type=_sizes, metavar="N[,N...]", help=f"{meaning}; several give a plot")
        else:
            parser.add_argument(flag, type=_size, metavar="N", help=meaning)
    parser.add_argument("--input", metavar="SHAPE", help="the shape of one sample, as in 3x224x224")
    parser.add_argument("--dtype", help="of the weights: fp32, bf16 or fp16 (default: the model's own)")
    parser.add_argument("--quantize", metavar="SCHEME", help="cost the linear layers as frozen nf4, int8 or fp8")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only an adapter on each linear layer")
    parser.add_argument("--checkpointing", action="store_true", help="run each block again in backward")
    parser.add_argument("--autocast", metavar="DTYPE", help="run under autocast to bf16 or fp16")
    parser.add_argument(
        "--optimizer", default="adamw", help="adamw (default), adam, sgd, sgd-momentum, adafactor, adamw-8bit, none"
    )
    parser.add_argument("--device", help="a name from `fxcost devices`, or a device file (default: this machine)")
    parser.add_argument("--real", action="store_true", help="allocate random weights, for code that reads values")
    parser.add_argument("--trust-remote-code", action="store_true", help="let a Hugging Face model run its own code")


def _size(text: str) -> int:
    """A k is 1,024."""
    number, thousands = re.subn(r"\s*[kK]\s*$", "", text)
    try:
        return int(number) * 1024**thousands
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number. Write it as in 8192 or 8k.") from None


def _sizes(text: str) -> list[int]:
    """Rising. Thousands written with commas are not taken for a list."""
    if re.search(r",0\d", text):
        raise argparse.ArgumentTypeError(f"commas part several sizes. For one, write {text.replace(',', '')}.")
    return sorted({_size(part) for part in text.strip(", ").split(",")})


def add_costing_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--master-weights", action="store_true", help="keep fp32 copies of 16-bit weights")
    parser.add_argument("--fuse", action="store_true", help="compile memory-bound ops, and take the loss in pieces")
    parser.add_argument("--measurements", default="auto", metavar="FILE", help="from `fxcost measure`, or none")
    parser.add_argument("--network", metavar="CARDS", help="of one machine, as in 8x400Gb/s (default: the device's)")
    parser.add_argument(
        "--headroom", metavar="SHARE", help="what the allocator reserves beyond its tensors (default: 8%% on a GPU)"
    )


def costing_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `analyze` and `plan`."""
    from fxcost.costs.memory.optimizers import Optimizer

    name = args.optimizer
    return {
        "autocast": args.autocast,
        "fuse": args.fuse,
        "optimizer": None if name.lower() == "none" else Optimizer(name, master_weights=args.master_weights),
        "measurements": None if args.measurements.lower() == "none" else args.measurements,
    }


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help="also save as .json, .html, .md, .csv, .dot, .svg, .png, .explorer.json or .trace.json; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    parser.add_argument("--depth", type=int, metavar="N", help="levels of modules to show")
    parser.add_argument("--top", type=int, default=5, metavar="N", help="kinds of op to show (default: 5)")


def check_outputs(args: argparse.Namespace) -> None:
    """Refuse now what could not be shown or written after the work."""
    from fxcost.render.formats import check_format

    whole_number("--top", args.top)
    if args.depth is not None:
        whole_number("--depth", args.depth)
    for path in args.output:
        check_format(path, plan=args.command != "analyze")
        check_writable(path)


def check_sheet_outputs(args: argparse.Namespace) -> None:
    from fxcost.render.formats import check_sheet_format

    for path in args.output:
        check_sheet_format(path)
        check_writable(path)


def emit(result: Any, args: argparse.Namespace) -> None:
    """Save a report or a plan, then print it."""
    from fxcost.render.terminal import print_result

    for path in args.output:
        result.save(path)
    if args.json:
        sys.stdout.write(codec.dumps(result._record))
    else:
        print_result(result._record, depth=args.depth, top=args.top)
