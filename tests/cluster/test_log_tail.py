import subprocess
import sys

from megarl.cluster.worker_group import log_tail


def test_a_failed_workers_last_lines_are_not_its_warnings(tmp_path):
    (tmp_path / "worker.py").write_text(
        "import sys, warnings\n"
        "print('cannot bind the port', file=sys.stderr)\n"
        "for n in range(30):\n"
        "    warnings.warn(f'old {n}' + '\\nuse the new one' * (n % 3), DeprecationWarning)\n"
        "warnings.warn_explicit('no source', FutureWarning, '<string>', 1)\n"
        "raise KeyError('gone')\n"
    )
    with (tmp_path / "log").open("w") as log:
        subprocess.run([sys.executable, tmp_path / "worker.py"], stderr=log)
    tail = log_tail(tmp_path / "log")
    assert all(
        text in tail for text in ("cannot bind the port", "Traceback", "raise KeyError", "KeyError: 'gone'")
    )
    assert "Warning" not in tail and "new one" not in tail
