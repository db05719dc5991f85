"""Weights from the actor's shards to the engines."""
