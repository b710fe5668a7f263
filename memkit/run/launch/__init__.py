"""The two ways to start a job's processes: as forks of a server, or as a command that was typed."""
