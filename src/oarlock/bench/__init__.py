"""Benchmarks that time Oarlock beside its peers, in the same run."""
