"""Runs a user's environment in a sandbox process: `host` is that side, and `client` the rollout worker's."""
