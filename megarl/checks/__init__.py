"""Checks that find mistakes before a job starts. Each is the logic of the command of the same name.

- `plan` checks a recipe's layout, memory, data and options by calculation. It needs no weights and no GPU.
- `preflight` runs the recipe on this CPU with a tiny random model, to check the user's data, rewards,
  environments and algorithm, and that the trainer, the engine and transformers agree.
- `doctor` checks the machines: versions, the network, and each kernel and library that only a GPU runs.
"""
