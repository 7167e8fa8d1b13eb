"""Multi-turn rollouts: environments and tools with TRL's conventions. docs/environments.md describes them."""
