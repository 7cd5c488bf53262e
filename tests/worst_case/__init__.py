"""Random requests, and a provider that bills each at its maximum possible cost."""
