"""External programs and libraries: where they are, and how they get there."""
