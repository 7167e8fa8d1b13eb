"""What this machine has, and what started this process."""
