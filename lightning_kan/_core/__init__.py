"""What every part shares: contracts, stored formats, criteria, files and random numbers. Nothing imports Lightning."""
