"""A module for each scheme of a bucket's URL, with `open_bucket(url)` and, if jobs need anything, `access(url)`."""
