"""Makes processes by forking them from a server that has already imported torch."""
