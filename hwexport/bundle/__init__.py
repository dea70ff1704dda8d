"""Export folders: the manifest, the README, and the results that commands record."""
