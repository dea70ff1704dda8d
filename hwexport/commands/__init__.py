"""What the commands do, whatever the target."""
