"""One module for each DVC stage, with the entry point `run(project)`."""
