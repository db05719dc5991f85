"""Chat messages, and how a model's chat template and tokenizer turn them into tokens.

- `messages`: the `Message` type, and the function that normalises what files, environments and agents give.
- `tools`: the schemas of the tools that a model may call.
- `media`: finds images, audio and video in a message, which megarl refuses.
- `template`: renders messages as text.
- `tokenizer`: encodes a prompt, or the messages between two of the model's turns.
- `thinking`: the tags with which reasoning models mark their thinking and their answer.
"""
