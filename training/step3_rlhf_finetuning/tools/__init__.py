"""Answers of several turns, between which users' functions run."""
