"""The run folder: checkpoints, resuming, the history of its settings, and export.

    config.yaml               the settings now in effect     run_folder.py
    settings/                 those that a resume replaced   history.py
    starts.jsonl, fork.json   how each start began           resuming.py, provenance.py
    checkpoints/step_N/       weights, optimizer, progress   checkpoints.py, pruning.py, export.py
    rollouts/, validation/    a Parquet file for each step   run_folder.py
    logs/                     process logs, and the lock     run_folder.py
    metrics.jsonl             a line for each step           megarl/metrics/loggers.py

docs/formats.md describes the files' contents.
"""
