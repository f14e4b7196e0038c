"""Networks, losses, and the one trainer that fits all replicas at once."""
