"""What other pods and volumes mean for where a pod may go."""
