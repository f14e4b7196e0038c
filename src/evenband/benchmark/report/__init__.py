"""The benchmark's pages and figures."""
