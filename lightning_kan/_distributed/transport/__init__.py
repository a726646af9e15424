"""Links between a job's processes: shared memory within a machine, and gloo between machines."""
