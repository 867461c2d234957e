"""Step 3's answers and verdict for models that are not being trained: `tercet generate` and `tercet evaluate`."""
