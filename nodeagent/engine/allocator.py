"""Sets glibc's allocator up for training on a CPU, which it allows only as a process starts."""

import os
import platform
import sys

TUNABLES = {
    # Aligning a tensor leaves crumbs. Kept in these caches, they stop its room from being used again.
    "tcache_count": 0,
    "mxfast": 0,
    # Each pass takes what the one before gave back, and fetching that from the kernel again is slow.
    "trim_threshold": 2**30,
    "mmap_threshold": 2**25,
    "hugetlb": 1,
}


def restart_tuned() -> None:
    """Does nothing the second time, or where the machine's owner has settings of their own."""
    if platform.libc_ver()[0] == "glibc" and "glibc.malloc" not in os.environ.get("GLIBC_TUNABLES", ""):
        ours = [f"glibc.malloc.{name}={value}" for name, value in TUNABLES.items()]
        tunables = ":".join(filter(None, [os.environ.get("GLIBC_TUNABLES"), *ours]))
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": tunables}
        )
