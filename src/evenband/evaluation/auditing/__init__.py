"""Where any library's intervals cover, and where they fall short."""
