"""Readers and writers of table files, and atomic file operations."""
