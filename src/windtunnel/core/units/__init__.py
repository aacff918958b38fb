"""Numbers and text as people type them."""
