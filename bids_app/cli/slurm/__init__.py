"""The `parkscan-slurm` command, which submits the levels as Slurm jobs."""
