"""Diagnoses PostgreSQL job queues.

The public surface is the commands, routes, tools and settings. In Python it is `__version__` alone.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
