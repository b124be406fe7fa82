"""What the scheduler keeps about each job: its state, its shape and its place in a queue."""
