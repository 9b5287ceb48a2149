"""Where a cut can fall, what crosses it, and each stage's module and price."""
