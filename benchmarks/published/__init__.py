"""Other people's measurements on GPUs, one module for each kind. docs/benchmarks.md names the files and their sources."""
