"""What each rank is doing, whom to blame, and the report. Needs no torch."""
