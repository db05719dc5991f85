"""Looking into finished runs: replay, comparisons and the report."""
