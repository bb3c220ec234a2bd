"""The benchmark command. It uses only the public API."""
