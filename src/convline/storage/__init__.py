"""Files, archives and on-disk caches."""
