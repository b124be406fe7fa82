"""The optional parts of the pass. Each is a plugin that is installed only if the policy and the fleet need it."""
