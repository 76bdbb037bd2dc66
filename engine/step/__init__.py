"""Runs the scheduler's steps: from scheduled chunks to one call of the backend, and on to sampled tokens."""
