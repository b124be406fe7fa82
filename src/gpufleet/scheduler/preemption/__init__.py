"""Which running jobs stand in the way of a waiting one: victims to stop now, or a reservation for later."""
