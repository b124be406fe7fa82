"""The devices that the scheduler chooses: who holds which, and what waiting pods need of them."""
