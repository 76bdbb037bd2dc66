"""ktserve's KV cache manager, which knows which page holds which tokens, and the cache tiers in RAM and on disk."""
