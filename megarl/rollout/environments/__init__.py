"""Runs a user's environment in a sandbox process, `environment_host`. `client` is the caller's side."""
