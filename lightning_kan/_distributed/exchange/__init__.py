"""The parameter server and its clients: how weights travel, and how they are averaged."""
