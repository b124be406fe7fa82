"""Webhooks. The control loop stores each message with the change that it tells of, and other threads send them."""
