"""Models inside DeepSpeed engines."""
