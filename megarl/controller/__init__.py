"""The controller: the one process that drives a run.

`runs.train` checks the inputs and starts Ray. An `Attempt` then starts the workers, and runs the `Loop`
until the run ends or a worker is lost. The loop gets its batches from a source in `sources/`, and trains
through a `TrainerGroup` for each model.
"""
