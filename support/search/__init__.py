"""Under retriever.py: indexes, encoders, reranking, and Search-R1's client and server."""
