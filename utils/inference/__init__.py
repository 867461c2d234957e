"""Answers from a saved model, for `tercet chat` and `tercet compare`."""
