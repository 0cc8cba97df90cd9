"""Detecting data leakage: duplicate images, and groups of images of one subject."""
