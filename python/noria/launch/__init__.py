"""Running a trainer and its replicas as jobs of a scheduler. docs/launch.md describes how."""
