"""Cuts, schedules, simulation and recomputation, on plain numbers. Nothing here imports torch."""
