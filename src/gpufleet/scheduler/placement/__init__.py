"""Where a job fits: the rules of a gang, and the stages that choose clusters, nodes and links."""
