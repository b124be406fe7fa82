"""The live driver: the same pass as the replay's, on real clusters and the real clock."""
