"""The kernel IR, and the emitters that write it for each kind of fusion group."""
