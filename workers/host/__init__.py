"""Which of its listed models a worker has loaded, and how they come and go."""
