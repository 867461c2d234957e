"""Stock transformers models, run on packed batches."""
