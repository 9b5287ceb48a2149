"""How long a call takes on a device."""
