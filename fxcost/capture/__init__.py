"""A model or callable to a tape of its calls and to an `fx.GraphModule`, without running a kernel."""
