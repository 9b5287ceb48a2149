"""MACs and FLOPs, forward and backward."""
