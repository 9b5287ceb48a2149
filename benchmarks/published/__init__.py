"""Other people's measurements on GPUs, one module for each kind. docs/accuracy.md names the files and their sources."""
