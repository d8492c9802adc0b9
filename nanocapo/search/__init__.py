"""Under retriever.py: indexes, BM25's terms, dense encoders, and Search-R1's protocol."""
