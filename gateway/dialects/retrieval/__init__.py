"""Embeddings and reranking, which kt-encoder computes."""
