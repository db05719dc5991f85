"""What can be checked before a job starts: its plan, a small trial run, and the machines."""
