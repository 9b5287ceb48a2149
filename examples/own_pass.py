"""A rewrite of your own among fxcost's passes, with the cost before and after.

It replaces attention that is written out as matmul, softmax and matmul with torch's fused call.
"""

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.passes.infra.pass_base import PassBase, PassResult
from torch.fx.passes.infra.pass_manager import PassManager

import fxcost
from fxcost.passes import BackwardCost, CountFlops, EstimateMemory, EstimateTime, ShapeProp


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.qkv, self.heads = nn.Linear(width, 3 * width), heads

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return torch.matmul(torch.softmax(torch.matmul(q, k.transpose(-2, -1)), -1), v)


class FuseAttention(PassBase):
    def call(self, graph_module):
        def written_out(q, k, v):
            return torch.matmul(torch.softmax(torch.matmul(q, k.transpose(-2, -1)), -1), v)

        def fused(q, k, v):
            return F.scaled_dot_product_attention(q, k, v, scale=1.0)

        return PassResult(graph_module, bool(fx.replace_pattern(graph_module, written_out, fused)))


def show(label):
    def print_cost(graph_module):
        seconds = sum(node.meta["time"].forward + node.meta["time"].backward for node in graph_module.graph.nodes)
        print(
            f"{label}: {seconds * 1e3:.2f} ms, {graph_module.meta['memory'].saved / 2**20:,.0f} MiB saved for backward"
        )
        return PassResult(graph_module, False)

    return print_cost


with fxcost.MetaTensorMode():
    model, x = Attention(1024, 16).bfloat16(), torch.empty(8, 4096, 1024, dtype=torch.bfloat16)

cost = [ShapeProp(), CountFlops(), BackwardCost(), EstimateMemory("h100"), EstimateTime("h100")]
PassManager([*cost, show("before"), FuseAttention(), *cost, show("after")])(fxcost.trace(model, x))
