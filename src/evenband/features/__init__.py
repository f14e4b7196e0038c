"""What each column holds, and its features."""
