"""What runs on each rank: steps, state, weights and checkpoints."""
