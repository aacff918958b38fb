"""Two runs that need not agree to the bit: on two machines, or with two settings."""
