"""The limit on open files, which connections and child processes soon reach."""

import resource

_MOST = 2**20  # a container's hard limit may be a billion, and some programs close each in turn


def allow_many_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST)), hard))
