"""Options: what they may hold, and how flags and config files are gathered."""
