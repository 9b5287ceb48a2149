"""The one road from a model and an example to an annotated graph, for `analyze`, `plan` and the runtime."""
