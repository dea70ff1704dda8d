"""Lowering for `--reloadable`: the integer graph's structure depends on no weight and no sample.

The ordinary lowering looks at values to save nodes and bits. This one decides only from operators,
shapes and options, and makes a parameter of every number that training or calibration can change.
"""
