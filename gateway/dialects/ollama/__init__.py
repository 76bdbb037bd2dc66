"""Ollama's chat and generate routes."""
