import multiprocessing.util
import os
import signal
from unittest import mock

from hypothesis import settings

import gym_minegrid  # noqa: F401  (registers the envs)

# Use one thread: pytest workers share the CPU cores, and the networks are too small
# for multithreading.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Restore the SIGINT handler, since background jobs ignore SIGINT and subprocesses
# inherit that disposition.
signal.signal(signal.SIGINT, signal.default_int_handler)

# multiprocessing creates its socket directory lazily, and a socket path is limited to about 100
# bytes. Create it now under /tmp, so that its path depends on neither TMPDIR nor test order.
if os.name == "posix":
    with mock.patch("tempfile.tempdir", "/tmp"):
        multiprocessing.util.get_temp_dir()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
