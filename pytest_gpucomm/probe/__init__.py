"""Live detection. All that touches the driver or MPI runs in child processes, under a deadline."""
