"""Immutable results and their JSON form. Nothing here imports torch."""
