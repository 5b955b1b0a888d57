"""The commands, which parse flags and TOML files into settings, run a level, and convert errors to exit codes."""
