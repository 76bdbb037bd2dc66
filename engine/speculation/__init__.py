"""Speculative decoding. A draft token counts only if the model then samples it, so no reply changes."""
