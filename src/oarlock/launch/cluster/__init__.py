"""Joins the launchers of several nodes into one job."""
