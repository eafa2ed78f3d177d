"""The programs that busload is measured against. Each is installed in a venv of its own under .peers/."""
