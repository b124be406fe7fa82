"""Answers to questions about jobs and the fleet. Nothing here changes the state."""
