"""The figures of docs/retrieval.md."""
