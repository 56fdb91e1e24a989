"""Runs a test on several ranks."""
