"""What a run learns from: data, prompts, rewards and episodes."""
