"""Sampling answers from the weights being trained."""
