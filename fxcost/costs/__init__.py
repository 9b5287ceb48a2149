"""What an op costs, and what a step of such ops costs: counts, memory and time."""
