"""Phase 3: from a `FormatPlan` to a `LoweredModel`.

Code outside this package uses only `graph.lower` and the classes in `result`.
"""
