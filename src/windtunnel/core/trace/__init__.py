"""The record of a rehearsal. Standard library and relative imports only, since the child loads it too."""
