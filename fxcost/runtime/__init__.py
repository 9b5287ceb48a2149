"""Micro-batches, stage modules, and the adaptor that runs them on torch.distributed.pipelining."""
