"""A project on disk: its paths, artifacts, image sources and caches, and its Python API."""
