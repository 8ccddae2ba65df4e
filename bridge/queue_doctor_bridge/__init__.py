"""Forwards MCP over stdio to a queue-doctor service over HTTPS. It has no public Python surface."""

# Two distributions hold this package and the bundle installs neither, so there is no metadata to read it from.
__version__ = "0.1.0"
