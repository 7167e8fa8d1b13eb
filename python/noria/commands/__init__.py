"""One module for each command. A command imports what is slow to load only when it runs."""
