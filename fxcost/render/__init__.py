"""Records to tables and pictures. Nothing here imports torch."""
