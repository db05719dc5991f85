"""The APIs that the endpoint serves, a file each. They are three spellings of one conversation.

Each reads its requests into a `ChatRequest` and writes a `ChatReply` in its own form, and does nothing else.
"""
