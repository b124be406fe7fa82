"""The words that every floor shares: jobs, fleets, the ledger, events, decisions and reasons."""
