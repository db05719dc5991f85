"""The OpenAI-compatible endpoint that a user's agent talks to."""
