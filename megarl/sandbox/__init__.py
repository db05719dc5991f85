"""The pool of processes in which users' rewards, environments and agents run."""
