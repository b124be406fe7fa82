"""The routes of jobs: as a run stores them, and as JSON and commands for switches."""
