"""What the backend knows of the cluster: its nodes, pods, Jobs and volumes."""
