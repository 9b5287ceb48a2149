"""Devices, their links, and the store of measurements. Importing it needs no torch."""
