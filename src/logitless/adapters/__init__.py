"""Adapters for trainers. Each is imported only on request."""
