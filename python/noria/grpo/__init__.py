"""TRL's `GRPOConfig` and `GRPOTrainer`, on Noria's loop. It does not import TRL."""
