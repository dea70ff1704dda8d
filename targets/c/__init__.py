"""The C target: renders the kernel IR as C99, and builds and runs it with the local compiler."""
