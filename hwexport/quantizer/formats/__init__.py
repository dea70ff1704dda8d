"""Phase 2: from a float model and its calibration to a `FormatPlan`. See `plan`."""
