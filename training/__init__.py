"""The commands and the training steps."""
