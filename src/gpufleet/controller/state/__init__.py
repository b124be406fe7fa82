"""What the control loop keeps in memory."""
