"""Starting the processes of a job, and linking each to rank 0."""
