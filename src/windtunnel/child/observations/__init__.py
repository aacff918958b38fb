"""Facts about the script that advice needs and no kernel shows."""
