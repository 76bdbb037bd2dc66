"""ktserve's encoder, which runs vision towers, embedders and rerankers as transformers' own modules."""
