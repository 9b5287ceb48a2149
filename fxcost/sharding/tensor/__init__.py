"""Tensor parallelism: finding what can be split over a group of devices, and the graph of one of them."""
