"""The operators. Each class holds its traits, shape rule, NumPy evaluation and range rule."""
