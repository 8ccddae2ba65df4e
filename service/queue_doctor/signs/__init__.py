"""Works out each queue's signs, and what is usual for them. Nothing here reads a database or a file."""
