"""The stages, with a file for each method."""
