"""Which data, settings and code made a model: git snapshots, provenance and the MLflow sync."""
