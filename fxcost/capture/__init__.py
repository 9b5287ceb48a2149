"""A model, or a graph from any front end, to a tape of its calls, without running a kernel."""
