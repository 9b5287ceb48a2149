"""What is alive at each moment of a step."""
