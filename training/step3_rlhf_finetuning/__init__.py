"""Step 3: reinforcement learning."""
