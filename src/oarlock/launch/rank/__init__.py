"""What runs inside a rank, around the user's code."""
