"""Any causal language model through transformers, as both the learner and the replica hold it."""
