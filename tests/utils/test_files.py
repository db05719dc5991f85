import json
import resource

import pytest

from megarl.analysis.report import write_report


def test_a_report_that_does_not_fit_names_its_path_and_keeps_the_old_page(tmp_path):
    """A limit on file sizes stands in for the full disk: it too fails a write halfway."""
    rollouts, page = tmp_path / "rows.jsonl", tmp_path / "out" / "page.html"
    rollouts.write_text(json.dumps({"group": 0, "prompt_ids": [1], "response_ids": [2], "reward": 0}))
    write_report([rollouts], page)
    old, limits = page.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(old) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match=str(page)):
            write_report([rollouts], page)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(page.parent.iterdir()) == [page] and page.read_bytes() == old
