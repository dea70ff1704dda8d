"""One kind of kernel stage for each kind of fusion group."""
