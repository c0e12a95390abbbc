"""The job registry, and running a job on many inputs."""
