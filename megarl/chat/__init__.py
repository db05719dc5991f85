"""Chat messages, and how a model's chat template and tokenizer turn them into tokens.

- `messages`: the `Message` type, and the function that normalises what files, environments and agents give.
- `tools`: the schemas of the tools that a model may call.
- `media`: finds the image in a part of a message, and any other media, which megarl refuses.
- `images`: decodes and stores images.
- `placeholders`: the tokens that stand for an image.
- `template`: renders messages as text.
- `tokenizer`: encodes a prompt, or the messages between two of the model's turns.
- `thinking`: the tags with which reasoning models mark their thinking and their answer.
"""
