"""The user's own job, on this CPU and on a tiny model of the same family."""
