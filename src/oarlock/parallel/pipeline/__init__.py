"""Pipelines a model without rewriting it.

Every stage runs the script's own function on the same microbatch. A block of an earlier stage is skipped, and
returns the output that was received for it; after the stage's last block the function is abandoned.
"""
