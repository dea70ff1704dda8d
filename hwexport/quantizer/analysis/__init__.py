"""Phase 4: from a `LoweredModel` to its error report and its warnings. See `report`."""
