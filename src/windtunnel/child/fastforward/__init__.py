"""Reaching what a real run meets later: its longest batch, evaluation, saving and the end of a generated text."""
