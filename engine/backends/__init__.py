"""The implementations of the decoder's operations."""
