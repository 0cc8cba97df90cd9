"""Read a data source into images with labels, splits and groups. The entry point is `source`."""
