"""What each rank is doing, when a job has failed, and the report. Needs no torch."""
