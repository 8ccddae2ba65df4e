"""What the service remembers: each queue's hours, its findings, and what changed. It is kept in SQLite."""
