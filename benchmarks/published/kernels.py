"""Single matmuls and attention kernels (NVIDIA, aiconfigurator). They are short bursts, timed without the host."""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.published.rows import Row, read_table
from fxcost.costs.counts.work import Work
from fxcost.costs.time.fit import Sample
from fxcost.costs.time.op_time import op_load
from fxcost.hardware.catalogue import resolve_device
from fxcost.ir.specs import OpCall, TensorSpec

aten = torch.ops.aten
_WEIGHTS = {"matmul": 0.1, "attention": 0.05}  # of one kernel's row, beside a whole timm model's


def rows(folder: Path) -> Iterator[Row]:
    for row in read_table(folder / "matmul-bf16.csv"):
        m, n, k = (int(row[size]) for size in "mnk")
        call = OpCall(aten.mm.default, (_bf16(m, k), _bf16(k, n)), (), (_bf16(m, n),))
        yield _row("matmul", row, (n, k), call, m * n * k)
    for row in read_table(folder / "attention-bf16.csv"):
        batch, length, width = int(row["batch_size"]), int(row["sequence"]), int(row["head_dim"])
        q, kv = (_bf16(batch, int(row[heads]), length, width) for heads in ("num_heads", "num_key_value_heads"))
        # The H100's rows ran kernels that are written for it, as cuDNN's are and torch's flash kernel is not.
        call = OpCall(aten._scaled_dot_product_cudnn_attention.default, (q, kv, kv, None, False, 0.0, True), (), (q,))
        # The rows come from an inference server, which is taken to write keys and values to its cache as well.
        write = OpCall(aten.index_put_.default, (kv, (), kv), (), (kv,))
        yield _row("attention", row, (q.shape[1], kv.shape[1]), call, 2 * q.numel * length, write, write)


def _bf16(*shape: int) -> TensorSpec:
    return TensorSpec.contiguous(shape, torch.bfloat16)


def _row(table: str, row: dict[str, str], group: tuple[int, int], call: OpCall, macs: int, *others: OpCall) -> Row:
    device = resolve_device(row["gpu"])
    loads = [op_load(call, Work(macs, 2 * macs), device), *(op_load(each, None, device) for each in others)]
    sample = Sample([(load._replace(host={}), 1) for load in loads], float(row["ms"]) / 1e3, _WEIGHTS[table])
    return Row(f"{table}-{row['gpu']}", device, str(group), " ".join(map(str, call.inputs)), sample)
