"""What one call does on the target device, found without data."""
