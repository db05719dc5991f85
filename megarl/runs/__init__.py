"""The run folder: checkpoints, resuming, the history of its settings, and export."""
