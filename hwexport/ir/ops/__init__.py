"""The operators. Each holds its shape rule, its NumPy meaning, its range rule and its traits."""
