"""Other people's measurements on GPUs, one module for each kind. docs/benchmarks.md has their sources."""
