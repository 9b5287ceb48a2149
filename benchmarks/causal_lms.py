"""Every causal language model that transformers lists, from its default config at full width: does a step analyse?

python -m benchmarks.causal_lms [--quick] [--only TYPE ...] [--seq 128] [--limit 180] [--log FILE]
"""

import json
import multiprocessing
import statistics
import tempfile
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fxcost
from benchmarks.options import parser_of
from fxcost.models.loading import load_model
from fxcost.models.request import Request

_QUICK = ("gpt2", "opt")


class Outcome(NamedTuple):
    model_type: str
    seconds: float
    error: str = ""
    unknown_ops: tuple[str, ...] = ()


def analyse(model_type: str, seq: int | None) -> fxcost.Report:
    """By way of a saved config.json, as a user's model comes."""
    config = transformers.AutoConfig.for_model(model_type)
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]
    if hasattr(config, "is_decoder"):  # an encoder's config must say so to serve as a causal model
        config.is_decoder = True
    with tempfile.TemporaryDirectory() as folder:
        config.to_json_file(Path(folder, "config.json"), use_diff=False)
        work = load_model(folder, Request(seq=seq))
    report = fxcost.analyze(work.model, work.args, work.kwargs, device="h100", measurements=None)
    if not (report.forward.macs and report.backward.macs):
        raise ValueError("The step has no products.")
    return report


def _attempt(model_type: str, seq: int, results: Connection) -> None:
    try:
        try:
            report = analyse(model_type, seq)
        except fxcost.FxcostError:  # it may take only its own length
            report = analyse(model_type, None)
        results.send(("", tuple(report.unknown_ops)))
    except Exception as error:
        results.send((f"{type(error).__name__}: {' '.join(str(error).split())[:400]}", ()))


def attempt(model_type: str, seq: int, limit: float) -> Outcome:
    """In a process of its own, so that a model that takes too long can be stopped."""
    context, start = multiprocessing.get_context("fork"), time.perf_counter()
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_attempt, args=(model_type, seq, sender))
    process.start()
    sender.close()
    try:
        error, unknown_ops = receiver.recv() if receiver.poll(limit) else (f"No answer in {limit:g} s.", ())
    except EOFError:
        error, unknown_ops = "The process died.", ()
    process.kill()
    process.join()
    return Outcome(model_type, round(time.perf_counter() - start, 1), error, unknown_ops)


def summarise(outcomes: list[Outcome]) -> None:
    seconds = [each.seconds for each in outcomes if not each.error]
    print(f"transformers {transformers.__version__}: {len(seconds)} of {len(outcomes)} analysed", end="")
    print(f", in a median of {statistics.median(seconds):.1f} s and at most {max(seconds):.0f} s" if seconds else "")
    for each in outcomes:
        if each.error or each.unknown_ops:
            print(f"  {each.model_type}: {each.error or 'unknown ops ' + ', '.join(each.unknown_ops)}")


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--only", nargs="+", metavar="TYPE", choices=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--seq", type=int, default=128, help="tokens in the one sample")
    parser.add_argument("--limit", type=float, default=180, help="seconds for each model")
    parser.add_argument("--log", type=Path, help="append each result here, and skip those that it holds")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    outcomes = {each.model_type: each for each in (Outcome(**json.loads(line)) for line in lines)}
    analyse(_QUICK[0], 8)  # so that no model pays for the imports
    for model_type in options.only or (_QUICK if options.quick else MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        if model_type not in outcomes:
            outcomes[model_type] = attempt(model_type, options.seq, options.limit)
            if options.log:
                with options.log.open("a") as log:
                    print(json.dumps(outcomes[model_type]._asdict()), file=log)
    summarise(list(outcomes.values()))


if __name__ == "__main__":
    main()
