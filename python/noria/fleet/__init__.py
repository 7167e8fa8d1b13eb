"""The replicas of a run, and the router before them."""
