"""The C core and its typed binding. Needs no torch."""
