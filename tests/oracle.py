"""Independent truths: what a real run on real tensors does."""

import contextlib
import math
import weakref
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


def tensors_in(item):
    if isinstance(item, torch.Tensor):
        return [item]
    if isinstance(item, dict):
        item = list(item.values())
    elif hasattr(item, "__dict__") and not callable(item):
        item = list(vars(item).values())
    return [t for part in item for t in tensors_in(part)] if isinstance(item, list | tuple) else []


def roots_of(output):
    """Where backward starts: the output's loss, or every output that needs a gradient."""
    loss = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)
    return list({id(t): t for t in tensors_in(output if loss is None else loss) if t.requires_grad}.values())


def run_backward(output):
    if roots := roots_of(output):
        torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])


class _Products(TorchDispatchMode):
    """Counts MACs from the shapes that reach the unfused kernels."""

    macs = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if name in ("mm", "bmm", "mv", "dot", "_int_mm"):
            self.macs += out.numel() * args[0].shape[-1]
        elif name in ("addmm", "baddbmm", "addmv", "addmm_", "baddbmm_"):
            self.macs += out.numel() * args[1].shape[-1]
        elif name == "convolution":
            self.macs += self._convolution(args[0], args[1], out, args[6])
        elif name == "convolution_backward":
            self.macs += self._convolution(args[1], args[2], args[0], args[7]) * sum(args[10][:2])
        elif name == "_grouped_mm":
            a, b, ends = args[0], args[1], args[2].tolist()
            for size in (end - start for start, end in zip([0, *ends], ends, strict=False)):
                rows, inner, columns = a.shape[-2], a.shape[-1], b.shape[-1]
                self.macs += size * (inner * columns if b.dim() == 3 else rows * (columns if a.dim() == 2 else inner))
        return out

    @staticmethod
    def _convolution(x, weight, y, transposed):
        positions = x if transposed else y
        return positions.shape[0] * math.prod(positions.shape[2:]) * weight.numel()


@contextlib.contextmanager
def unfused(model):
    """oneDNN's LSTM hides its products. Its convolutions do not, and are far quicker than the others."""
    may_recur = not isinstance(model, torch.nn.Module) or any(isinstance(m, torch.nn.LSTM) for m in model.modules())
    onednn, fast_path = torch.backends.mkldnn.enabled, torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mkldnn.enabled = not may_recur and not isinstance(model, torch.fx.GraphModule)
        torch.backends.mha.set_fastpath_enabled(False)
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mkldnn.enabled = onednn
        torch.backends.mha.set_fastpath_enabled(fast_path)


def real_macs(model, args=(), kwargs=None):
    """Forward and backward MACs of a real run with fused kernels off. Backward includes any recomputation."""
    with unfused(model):
        with _Products() as forward:
            output = model(*args, **(kwargs or {}))
        with _Products() as backward:
            run_backward(output)
    return forward.macs, backward.macs


def gradients(function, model, args=(), kwargs=None, seed=1):
    """The outputs, then each parameter's gradient, of one run that starts from `seed`."""
    model.zero_grad()
    torch.manual_seed(seed)
    output = function(*args, **(kwargs or {}))
    generator = torch.Generator().manual_seed(0)
    if roots := roots_of(output):
        torch.autograd.backward(roots, [torch.rand(root.shape, generator=generator).to(root) for root in roots])
    found = [t.detach().clone() for t in tensors_in(output)], {name: p.grad for name, p in model.named_parameters()}
    model.zero_grad()
    return found


class Storages(TorchDispatchMode):
    """The bytes of the storages that real ops return, for as long as each lives."""

    def __init__(self):
        super().__init__()
        self.alive, self.total, self.peak = {}, 0, 0

    def add(self, tensors):
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if id(storage) not in self.alive:
                self.alive[id(storage)] = storage.nbytes(), weakref.ref(storage, self._forget(id(storage)))
                self.total += storage.nbytes()
        self.peak = max(self.peak, self.total)

    def _forget(self, key):
        def forget(_):
            self.total -= self.alive.pop(key)[0]

        return forget

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        self.add(t for t in tree_leaves(out) if isinstance(t, torch.Tensor))
        return out


class RealMemory(NamedTuple):
    saved: int
    peak: int


def real_memory(model, args=(), kwargs=None, optimizer=None, autocast=None, backward=True):
    """One real step that starts with no gradients, and with the optimizer's state in place."""

    def forward():
        with torch.autocast("cpu", autocast, enabled=autocast is not None), torch.set_grad_enabled(backward):
            return model(*args, **(kwargs or {}))

    saved = {}

    class Pack:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            saved[id(self)] = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()

        def __del__(self):
            del saved[id(self)]

    with torch.autograd.graph.saved_tensors_hooks(Pack, lambda pack: pack.tensor):
        output = forward()
    state = [*model.parameters(), *model.buffers()]
    own = {tensor.untyped_storage().data_ptr() for tensor in state}
    saved_bytes = sum(nbytes for address, nbytes in set(saved.values()) if address not in own)
    if optimizer:
        run_backward(output)
        optimizer.step()
    del output
    model.zero_grad()

    with Storages() as storages:
        storages.add([*state, *tensors_in((args, kwargs)), *tensors_in(optimizer and list(optimizer.state.values()))])
        output = forward()
        run_backward(output)
        del output
        if optimizer:
            optimizer.step()
    model.zero_grad()
    return RealMemory(saved_bytes, storages.peak)
