"""The learner on transformers, PEFT and FSDP2, for any causal language model."""
