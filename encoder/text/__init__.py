"""Embedders and rerankers: transformers' own models, run as their files declare."""
