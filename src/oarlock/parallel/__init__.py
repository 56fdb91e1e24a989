"""Trains an unmodified module under the world's layout, with the result of one process."""
