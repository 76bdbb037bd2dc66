"""Embedders and rerankers: transformers' own models, run as their files declare.

sentence-transformers is not used, because it needs SciPy and scikit-learn and truncates input without saying so.
"""
