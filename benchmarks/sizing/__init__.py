"""What jobs far larger than any that has been run would need: measured rates, the planner and a simulation."""
