"""Design-space exploration: finds the folding that meets a request."""
