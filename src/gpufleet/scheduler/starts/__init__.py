"""When waiting jobs will start: a rough wait from the fleet as it is, corrected by how earlier waits ended."""
