"""The papers' own illustrations and experiments."""
