"""Reads the user's samples and tables, and writes files safely."""
