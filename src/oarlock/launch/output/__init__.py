"""Where the ranks' output goes."""
