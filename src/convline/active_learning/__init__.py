"""Active learning: ranking unlabelled images by how much a label would help."""
