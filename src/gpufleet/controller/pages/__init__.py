"""Answers of a bounded size about a fleet of any size: the overview, and pages of jobs, nodes and teams."""
