"""The types that every layer shares: jobs, fleets, allocations, attempts, events, decisions and reasons."""
