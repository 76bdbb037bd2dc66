"""Turns a model's Markdown into trees for the page to draw. Only the worker process imports the modules here."""
