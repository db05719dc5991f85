"""The `code` reward: 1 if the response's Python program passes all of the row's tests, and 0 otherwise.

`ground_truth` reads the tests, `code_blocks` finds the program, and `reward` runs each test in a sandbox of
its own. A test that calls the program's functions does so through `harness`.
"""
